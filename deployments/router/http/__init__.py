"""The HTTP port: its shared plumbing, and the native API."""
