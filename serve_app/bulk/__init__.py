"""Predictions for any number of files, in bounded memory and resumably."""
