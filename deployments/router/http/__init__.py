"""The HTTP port: what all of its protocols share, and its pages."""
