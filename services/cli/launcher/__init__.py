"""Supervision of the full stack on one host, without Docker or root privileges."""
