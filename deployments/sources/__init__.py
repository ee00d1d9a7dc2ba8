"""What the models folder says: its tags, versions and settings. Imports no Ray."""
