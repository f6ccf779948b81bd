"""Closed-form estimates of the memory traffic, latency and energy of layers."""
