"""Validation results for each class, stored with a model. Imports no torch."""

from typing import Final

import msgspec

from rangeline.shared.models import StoredModel

CLASS_METRICS_FILE: Final = "class-metrics.json"
"""A model file, not a manifest field, because older releases reject unknown manifest fields."""


class ClassMetrics(msgspec.Struct, frozen=True, kw_only=True):
    chip_count: int
    """Chips of the class in the dataset, including the validation chips."""
    validation_chip_count: int
    recall: dict[str, float]
    """Fraction of its validation tracks whose most probable class is correct, by track length."""


def read_class_metrics(model: StoredModel) -> dict[str, ClassMetrics]:
    """Return the metrics by class name; empty for a model without them, such as an ensemble."""
    if CLASS_METRICS_FILE not in model.files:
        return {}
    return msgspec.json.decode(model.read_file(CLASS_METRICS_FILE), type=dict[str, ClassMetrics])
