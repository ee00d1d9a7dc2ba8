"""The router's own sockets. Serve's proxy would cost more than most models do."""
