"""Class names: read from files as people save them, and matched with a model's class numbers."""
