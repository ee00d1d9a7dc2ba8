"""tagserve's own API, over HTTP, TCP and handles."""
