"""Trains a network on labelled chips and stores it as a model.

`train_model` runs every step. A search calls `fit_network` for each trial, and `publish_network`
for the best one.
"""

from rangeline.training.trainer.pipeline import (
    FittedNetwork,
    fit_network,
    load_training_data,
    publish_network,
    train_model,
)
from rangeline.training.trainer.resources import TooLargeError, require_exportable

__all__ = [
    "FittedNetwork",
    "TooLargeError",
    "fit_network",
    "load_training_data",
    "publish_network",
    "require_exportable",
    "train_model",
]
