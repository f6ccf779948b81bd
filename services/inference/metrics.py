"""The inference metrics. Label values come from the model store, which bounds their cardinality."""

from collections.abc import Sequence
from functools import cache
from typing import Literal

from prometheus_client import Counter, Gauge, Histogram

from rangeline.services.api import metric_names
from rangeline.shared.results import Answer

BATCH_SIZE = Histogram(
    metric_names.BATCH_SIZE, "Targets or frames in a batch.", buckets=(1, 2, 4, 8, 16, 32, 64)
)
DEAD_FRAMES = Counter(metric_names.DEAD_FRAMES, "Frames whose result is an error.")
FRAME_SECONDS = Histogram(
    metric_names.FRAME_DURATION,
    "Time from a frame's arrival at ingest to its result.",
    buckets=metric_names.LATENCY_BUCKETS_S,
)
MODEL_LOADED = Gauge(metric_names.MODEL_LOADED, "1 for each loaded version.", ["model", "version"])
REDIS_MEMORY = Gauge(metric_names.REDIS_MEMORY_USED, "Fraction of Redis's memory limit in use.")
_RECOGNITIONS = Counter(
    metric_names.RECOGNITIONS,
    "Predictions by label. The label of an out-of-distribution target is empty.",
    ["path", "model", "label"],
)
_CONFIDENCE = Histogram(
    metric_names.CONFIDENCE,
    "Probability of the most probable class.",
    ["model"],
    buckets=(0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0),
)

_get_recognition_counter = cache(_RECOGNITIONS.labels)
_get_confidence_histogram = cache(_CONFIDENCE.labels)


def record_predictions(path: Literal["stream", "direct"], predictions: Sequence[Answer]) -> None:
    """Record the labels and confidences of `predictions`, which must all be from one model."""
    if predictions:
        model = predictions[0].model
        labels = [prediction.label for prediction in predictions]
        for label in set(labels):
            _get_recognition_counter(path, model, label or "").inc(labels.count(label))
        confidence_histogram = _get_confidence_histogram(model)
        for prediction in predictions:
            confidence_histogram.observe(max(prediction.probabilities.values()))
