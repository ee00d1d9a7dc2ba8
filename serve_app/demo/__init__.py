"""Two real models to try the server on."""
