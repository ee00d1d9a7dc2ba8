"""Keeps the running model apps in step with the models folder."""
