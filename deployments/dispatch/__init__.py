"""The way from a request to its result, for the router, pipelines, the gate and offline commands."""
