"""Converts a trained or imported network into a calibrated, stored model."""
