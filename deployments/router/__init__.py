"""Takes requests over every protocol and dispatches them by tag. Never imports TensorFlow."""
