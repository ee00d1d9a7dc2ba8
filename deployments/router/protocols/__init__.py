"""Each protocol turns its messages into a `Request`, and a `Result` into its reply."""
