"""Datasets, architectures, training and evaluation."""
