"""Confidence intervals of accuracy that account for the correlation between neighbouring tracks.

Neighbouring chips are near duplicates and neighbouring tracks overlap, so errors are correlated.
The interval is the Wilson score interval at the effective sample size: the number of independent
tracks that would give the same variance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Final

import numpy as np
from numpy.typing import NDArray

from rangeline.training.evaluation.results import TrackResult

_Z_95: Final = 1.96
_MAX_CLUSTERS_PER_VEHICLE: Final = 12
"""A cluster is an azimuth sector of one vehicle. Clusters are treated as independent."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ProportionEstimate:
    value: float
    low: float
    high: float
    """`low` and `high` bound the 95% confidence interval."""
    n_tracks: int


def estimate_accuracy(results: Sequence[TrackResult], length: int) -> ProportionEstimate:
    """Return the accuracy of `results`, tracks of `length` frames, with a 95% confidence interval.

    `results` must be ordered by vehicle and then by azimuth, as in `Evaluation.results`.
    """
    is_correct = np.array([result.is_correct for result in results], float)
    true_class_probabilities = np.array(
        [result.recognition.probabilities[result.true_label] for result in results]
    )
    clusters = _assign_clusters(results, length)
    # A few errors are too few to estimate the correlation, so the true-class probability is used
    # as well, and the larger design effect applies.
    design_effects = [
        _compute_design_effect(values, clusters)
        for values in (is_correct, true_class_probabilities)
        if clusters[-1] and np.ptp(values) > 1e-9
    ]
    effective_size = len(results) / max(design_effects) if design_effects else clusters[-1] + 1
    disjoint_track_count = len({id(result.first_example) for result in results}) / length
    accuracy = float(is_correct.mean())
    sample_size = max(min(float(effective_size), disjoint_track_count), 1.0)
    low, high = _compute_wilson_interval(accuracy, sample_size)
    return ProportionEstimate(value=accuracy, low=low, high=high, n_tracks=len(results))


def get_vehicle_key(result: TrackResult) -> tuple[str, str]:
    """Return the class and serial number of the track's vehicle; the serial is "" if unknown."""
    return result.true_label, result.first_example.truth.serial or ""


def _assign_clusters(results: Sequence[TrackResult], length: int) -> NDArray[np.intp]:
    """Return each track's cluster index, shape (track,), in ascending order from zero.

    Each vehicle's tracks are split into contiguous clusters of at least 2 * `length` tracks.
    """
    clusters: list[int] = []
    for _, tracks in groupby(results, get_vehicle_key):
        track_count = len(list(tracks))
        first_cluster = clusters[-1] + 1 if clusters else 0
        cluster_count = min(_MAX_CLUSTERS_PER_VEHICLE, max(track_count // (2 * length), 1))
        clusters += [
            first_cluster + index * cluster_count // track_count for index in range(track_count)
        ]
    return np.array(clusters)


def _compute_design_effect(values: NDArray[np.float64], clusters: NDArray[np.intp]) -> float:
    """Return the ratio of cluster-robust to i.i.d. variance of the mean of `values`, at least 1."""
    deviations = values - values.mean()
    cluster_count, sum_of_squares = clusters[-1] + 1, np.square(deviations).sum()
    cluster_sums = np.bincount(clusters, deviations)
    between_clusters = np.square(cluster_sums).sum() * cluster_count / (cluster_count - 1)
    return max(float(between_clusters / sum_of_squares), 1.0)


def _compute_wilson_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    """Return the bounds of the 95% Wilson score interval, which always contains `proportion`."""
    shrinkage = _Z_95**2 / sample_size
    centre = (proportion + shrinkage / 2) / (1 + shrinkage)
    radicand = shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4
    half_width = math.sqrt(radicand) / (1 + shrinkage)
    low, high = min(centre - half_width, proportion), max(centre + half_width, proportion)
    return max(low, 0.0), min(high, 1.0)
