"""Conversion of fused scores to class probabilities and an out-of-distribution decision."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Final

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.models.manifest import Calibration, Manifest
from rangeline.shared.models.scores import Scores

DEFAULT_THRESHOLD: Final = 0.0


class Recognition(Struct, frozen=True, kw_only=True):
    """The calibrated prediction for one target."""

    label: str | None
    """The most probable class, or None if the target is out-of-distribution."""
    probabilities: dict[str, float]
    chips: int
    """The number of chips of the target that have been observed."""
    in_distribution_score: float | None = None
    """Zero at the calibrated threshold, and about one for the median validation chip. None if the
    model has no calibrated threshold."""

    @property
    def most_probable_class(self) -> str:
        return max(self.probabilities, key=self.probabilities.__getitem__)

    def apply_threshold(self, threshold: float | None) -> Recognition:
        """Return a copy that has a label only if its score is at least `threshold`.

        Returns `self` if `threshold` or the score is None. See also `validate_threshold`.
        """
        if threshold is None or self.in_distribution_score is None:
            return self
        is_accepted = self.in_distribution_score >= threshold
        return structs.replace(self, label=self.most_probable_class if is_accepted else None)


def validate_threshold(threshold: float | None, manifest: Manifest | None = None) -> None:
    """Raise `InvalidInputError` if `threshold` is NaN, or is set for a model without a score."""
    if threshold is None:
        return
    if math.isnan(threshold):
        raise InvalidInputError(
            "`threshold` is NaN. Set it to the lowest in-distribution score that gets a label, or "
            "omit it for the default of 0."
        )
    if manifest and all(member.calibration.threshold is None for member in manifest.members):
        raise InvalidInputError(
            "`threshold` is set, but the model has no in-distribution score, so it labels every "
            "target. Omit it, or fit a score with `rangeline calibrate`."
        )


def compute_recognitions(
    manifest: Manifest, track_scores: Scores, chip_counts: Sequence[int]
) -> list[Recognition]:
    """Calibrate `track_scores`, with leading axes (tracks, members), and combine the members.

    `chip_counts` is the length of each track, which selects its temperature and threshold.
    """
    classes = manifest.classes
    calibrations = tuple([member.calibration for member in manifest.members])
    table = _build_calibration_table(calibrations, len(classes))
    offsets, weights = table.take(chip_counts, axis=1, mode="clip")
    calibrated = Scores(np.add.reduce((track_scores.packed - offsets) * weights, axis=1))
    logits, scores = calibrated.logits, calibrated.in_distribution_score
    has_score = any(calibration.threshold is not None for calibration in calibrations)
    probabilities = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    return [
        Recognition(
            label=classes[row.index(max(row))] if score >= DEFAULT_THRESHOLD else None,
            probabilities=dict(zip(classes, row, strict=True)),
            chips=chip_count,
            in_distribution_score=score if has_score else None,
        )
        for row, score, chip_count in zip(
            probabilities.tolist(), scores.tolist(), chip_counts, strict=True
        )
    ]


@lru_cache(maxsize=64)
def _build_calibration_table(
    calibrations: tuple[Calibration, ...], class_count: int
) -> NDArray[np.float64]:
    """Return offsets and weights for packed scores, shape (2, chip count, members, classes + 1).

    The sum of (scores - offsets) * weights over the members is the mean of the temperature-scaled
    logits, followed by the mean in-distribution score of the members that have a threshold.
    Parameters are interpolated linearly in log2(chip count).
    """
    max_chip_count = max(calibration.chips[-1] for calibration in calibrations)
    scored_member_count = sum(calibration.threshold is not None for calibration in calibrations)
    log_counts = np.log2(np.arange(max_chip_count + 1).clip(1))
    offsets, weights = table = np.zeros((2, len(log_counts), len(calibrations), class_count + 1))
    for index, calibration in enumerate(calibrations):
        member_offsets, member_weights = Scores(offsets[:, index]), Scores(weights[:, index])
        fitted_log_counts = np.log2(calibration.chips)
        temperatures = np.interp(log_counts, fitted_log_counts, calibration.temperature)
        member_weights.logits[:] = 1 / (temperatures[:, np.newaxis] * len(calibrations))
        if calibration.threshold is not None:
            thresholds = np.interp(log_counts, fitted_log_counts, calibration.threshold)
            member_offsets.in_distribution_score[:] = thresholds
            scale = calibration.familiarity_scale * scored_member_count
            member_weights.in_distribution_score[:] = 1 / scale
    return table
