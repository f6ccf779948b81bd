"""The inference service: runs models on queued frames and direct calls, and serves the store."""
