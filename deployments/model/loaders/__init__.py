"""Every model format, turned into one: a TensorFlow graph with named signatures."""
