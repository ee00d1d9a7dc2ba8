"""Builds the Serve graph, gets a Ray cluster for it, and runs the server's process."""
