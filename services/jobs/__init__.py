"""Queued jobs: the service that accepts them, their state in Redis, and the RQ worker."""
