"""The deployment that runs one version of a model: decode, batch, run the engine, read the outputs."""
