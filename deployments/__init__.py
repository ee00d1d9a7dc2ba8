"""What runs inside Ray. Private: only what `serve_app` exports is public."""
