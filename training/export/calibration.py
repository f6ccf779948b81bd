"""Fitting of temperatures and out-of-distribution thresholds per track length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray

from rangeline.shared.chips import Floats
from rangeline.shared.models import Calibration
from rangeline.shared.models.recognizer import Graph
from rangeline.training.data.splits import ValidationSet
from rangeline.training.data.track_protocols import TRACK_LENGTHS
from rangeline.training.recipes import FALSE_REJECTION_RATE

_TEMPERATURE_GRID: Final = np.geomspace(0.02, 50, 120)
"""The candidate temperatures, in units of the logits' standard deviation."""


@dataclass(frozen=True, kw_only=True, slots=True)
class CalibrationResult:
    """A fitted calibration, with the validation metrics that were measured while fitting it."""

    calibration: Calibration
    accuracy: dict[str, float]
    """Accuracy on the validation tracks by length; the mean recall if classes are imbalanced."""
    recall: dict[str, list[float]]
    """The recall of each class, by track length."""
    chip_counts: list[int]
    """The number of validation chips of each class."""


def calibrate_graph(
    graph: bytes, validation_set: ValidationSet, false_rejection_rate: float = FALSE_REJECTION_RATE
) -> CalibrationResult:
    """Fit a calibration for each of `TRACK_LENGTHS` to the scores of the ONNX `graph`.

    At every length, at most `false_rejection_rate` of the validation tracks score below the
    threshold, at varying and at static aspect.
    """
    score_tracks = Graph(graph).build_track_scorer(
        validation_set.preprocessor, validation_set.preprocessed_chips
    )
    chip_count = validation_set.chip_count
    chip_counts = np.bincount(validation_set.labels[:chip_count])
    temperatures, quantiles, track_scores, median_scores, accuracy, recall = [], [], [], [], {}, {}
    for length in TRACK_LENGTHS:
        tracks = validation_set.build_tracks(length)
        varying_aspect = score_tracks(tracks)
        static_aspect = score_tracks([[track[0]] * length for track in tracks])
        logits = varying_aspect.logits
        in_distribution_scores = np.stack(
            [varying_aspect.in_distribution_score, static_aspect.in_distribution_score]
        )
        first_indices = np.array([track[0] for track in tracks])
        labels = validation_set.labels[first_indices]
        weights = validation_set.weights[first_indices]
        # An original chip weighs as much as all its augmented views, which alone are too difficult.
        view_weights = np.where(first_indices < chip_count, validation_set.view_count - 1, 1)
        temperatures.append(
            fit_temperature(
                logits, labels, independent_sample_count=chip_count, weights=weights * view_weights
            )
        )
        is_correct = logits.argmax(axis=1) == labels
        accuracy[str(length)] = float(np.average(is_correct, weights=weights))
        recall[str(length)] = (np.bincount(labels, is_correct) / np.bincount(labels)).tolist()
        track_scores.append(varying_aspect.in_distribution_score)
        quantiles.append(
            min(_get_quantile(row, weights, false_rejection_rate) for row in in_distribution_scores)
        )
        median_scores.append(
            _get_quantile(in_distribution_scores.ravel(), np.tile(weights, 2), 0.5)
        )

    thresholds = np.minimum(quantiles, extend_threshold(quantiles[0], track_scores))
    calibration = Calibration(
        chips=TRACK_LENGTHS,
        temperature=tuple(temperatures),
        threshold=tuple(thresholds.tolist()),
        familiarity_scale=max(median_scores[0] - quantiles[0], 1e-3),
    )
    return CalibrationResult(
        calibration=calibration, accuracy=accuracy, recall=recall, chip_counts=chip_counts.tolist()
    )


def extend_threshold(threshold: float, scores_by_length: Sequence[Floats]) -> tuple[float, ...]:
    """Return the single-chip `threshold`, shifted with the mean score of tracks of each length.

    It does not tighten as a longer track's score varies less, because what makes a vehicle
    atypical, such as its stowage or the depression angle, does not average out. It is constant for
    a score that is a mean over chips.
    """
    mean_scores = np.mean(scores_by_length, axis=1, dtype=np.float64)
    return tuple((threshold + (mean_scores - mean_scores[0])).tolist())


def fit_temperature(
    logits: Floats,
    labels: NDArray[np.intp],
    *,
    independent_sample_count: int,
    weights: NDArray[np.float64] | None = None,
) -> float:
    """Return the divisor of `logits`, shape (samples, classes), that minimises the cross-entropy.

    The loss is averaged with `weights`. Labels are smoothed by 1 / (`independent_sample_count` + 2)
    (Laplace's rule of succession), because a few hundred correct predictions do not prove that the
    error rate is zero.
    """
    smoothing_epsilon = 1 / (independent_sample_count + 2)
    targets = np.full(logits.shape, smoothing_epsilon / (logits.shape[1] - 1))
    targets[np.arange(len(labels)), labels] = 1 - smoothing_epsilon
    shifted_logits = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)

    def compute_cross_entropy(temperature: float) -> float:
        scaled = shifted_logits / temperature
        losses = np.log(np.exp(scaled).sum(axis=1)) - np.sum(targets * scaled, axis=1)
        return float(np.average(losses, weights=weights))

    mean = np.average(shifted_logits.mean(axis=1), weights=weights)
    variance = np.average(np.square(shifted_logits - mean).mean(axis=1), weights=weights)
    return float(min(_TEMPERATURE_GRID * max(np.sqrt(variance), 1e-6), key=compute_cross_entropy))


def _get_quantile(values: Floats, weights: NDArray[np.float64], probability: float) -> float:
    if np.ptp(weights):  # NumPy interpolates only unweighted quantiles.
        return float(np.quantile(values, probability, weights=weights, method="inverted_cdf"))
    return float(np.quantile(values, probability))
