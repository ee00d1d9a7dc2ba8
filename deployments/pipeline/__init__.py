"""The deployment that runs a pipeline's steps on the models' own replicas."""
