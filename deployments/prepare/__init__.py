"""Opens and probes a model once, and writes the snapshot that replicas load."""
