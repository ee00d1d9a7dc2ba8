"""Live images that are kept for retraining, and the labels that people give them."""
