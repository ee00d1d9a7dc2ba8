"""Changes a models folder for `deploy` and `promote`. The server itself only ever reads it."""
