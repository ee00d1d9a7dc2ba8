"""What becomes of each request, as metrics and as an access log."""
