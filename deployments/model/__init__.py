"""From a model's files to its answers: loaders, prepare, engines, images, outputs."""
