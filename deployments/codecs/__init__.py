"""Reads and writes JSON that holds large arrays."""
