"""Confidence bins for the expected calibration error (ECE) and the reliability diagram."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray

_BIN_COUNT: Final = 10


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class CalibrationBins:
    """Statistics of the non-empty confidence bins, in ascending order. Arrays have shape (bin,)."""

    counts: NDArray[np.intp]
    mean_confidences: NDArray[np.float64]
    accuracies: NDArray[np.float64]
    expected_calibration_error: float
    """The mean of |mean confidence - accuracy| over the bins, weighted by `counts`."""


def compute_calibration_bins(
    confidences: Sequence[float], is_correct: Sequence[bool]
) -> CalibrationBins:
    """Group predictions into ten equal-width bins of their `confidences`, which lie in [0, 1]."""
    bin_indices = np.minimum(_BIN_COUNT * np.asarray(confidences), _BIN_COUNT - 1).astype(int)
    counts = np.bincount(bin_indices)
    is_occupied = counts > 0
    gaps = np.bincount(bin_indices, np.subtract(confidences, is_correct))
    return CalibrationBins(
        counts=counts[is_occupied],
        mean_confidences=np.bincount(bin_indices, confidences)[is_occupied] / counts[is_occupied],
        accuracies=np.bincount(bin_indices, is_correct)[is_occupied] / counts[is_occupied],
        expected_calibration_error=sum(np.abs(gaps).tolist()) / len(confidences),
    )
