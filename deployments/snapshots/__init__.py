"""Prepared models on disk: their layout, their cache, and fetching them from another node."""
