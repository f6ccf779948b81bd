"""Accuracy, rejection and calibration metrics of a stored model. Imports no torch."""
