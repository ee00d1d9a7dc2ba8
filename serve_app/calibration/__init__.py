"""Settles a model's preprocessing from its author's code, labelled photos and its owner's answers."""
