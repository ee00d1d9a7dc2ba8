"""Finds the preprocessing that a model was trained with, from some photos."""
