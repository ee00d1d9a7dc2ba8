"""Plain data that the router, the model replicas and the Supervisor share."""
