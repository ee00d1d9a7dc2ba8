"""Measurements. Every claim is a ratio between figures from one run."""
