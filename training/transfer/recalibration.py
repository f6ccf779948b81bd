"""`calibrate`: new temperatures and thresholds for unchanged networks. Imports no torch."""

import math
from collections.abc import Sequence
from typing import Final

import msgspec
import numpy as np

from rangeline.shared.chips import Floats
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.models import (
    Calibration,
    Manifest,
    PreprocessedChip,
    Recognition,
    Scores,
    StoredModel,
    compute_recognitions,
)
from rangeline.shared.models.recognizer import Recognizer
from rangeline.training.data import Dataset
from rangeline.training.data.class_balance import get_sample_weights
from rangeline.training.data.track_protocols import TRACK_LENGTHS, build_stream_tracks
from rangeline.training.export.calibration import extend_threshold, fit_temperature
from rangeline.training.export.model_builder import UnpublishedModel, build_recalibrated_model
from rangeline.training.recipes import FALSE_REJECTION_RATE
from rangeline.training.requests import CalibrationRequest, Progress, ProgressCallback
from rangeline.training.transfer.summary import (
    CalibrationSummary,
    DerivationSummary,
    UnknownClassSummary,
    summarize_derivation,
)

_MIN_CHIP_COUNT: Final = 20
_MIN_SCORE_SCALE: Final = 1e-3
_THRESHOLD_TOLERANCE: Final = 1e-4
"""In normalised score units. Rounding must not reject chips whose scores tie at the threshold."""


def calibrate_model(
    request: CalibrationRequest, parent: StoredModel, data: Dataset, on_progress: ProgressCallback
) -> tuple[UnpublishedModel, DerivationSummary]:
    """Refit the calibration of `parent` to the unaugmented chips of its classes in `data`."""
    manifest = parent.manifest
    rate = request.false_rejection_rate or FALSE_REJECTION_RATE
    is_known = np.array([example.label in manifest.classes for example in data.examples])
    known_data = data.select_examples(np.flatnonzero(is_known).tolist())
    _validate_chip_count(known_data, parent, rate)

    on_progress(Progress(stage="calibrating"))
    recognizer = Recognizer(parent)
    chips = [manifest.preprocess_chip(example.chip) for example in data.examples]
    scores = recognizer.compute_track_scores(chips, [[index] for index in range(len(chips))])
    known_chips = [chips[index] for index in np.flatnonzero(is_known)]
    thresholds = fit_thresholds(scores.in_distribution_score[is_known], rate)
    calibrations = _fit_calibrations(recognizer, known_data, known_chips, thresholds)
    model = build_recalibrated_model(parent, calibrations)
    calibration = _summarize_calibration(model.manifest, manifest, data, scores, rate)
    summary = summarize_derivation(parent, data, known_data)
    if summary.seen_in_training:
        warning = (
            f"warning: {summary.seen_in_training:,} of these {summary.chips:,} chips were in the "
            f"training set of {parent.ref}, so more than {rate:.1%} of new chips will get no label."
        )
        on_progress(Progress(stage="calibrating", note=warning))
    return model, msgspec.structs.replace(summary, calibration=calibration)


def fit_thresholds(scores: Floats, false_rejection_rate: float) -> list[tuple[float, float]]:
    """Return each member's (threshold, scale) for its `scores`, shape (chips, members).

    A model's score is the mean of (score − threshold) / scale over its members. Thresholds fitted
    separately would not give that mean the requested rate, so they are shifted together.
    """
    thresholds = np.quantile(scores, false_rejection_rate, axis=0).astype(np.float64)
    scales = np.maximum(np.median(scores, axis=0) - thresholds, _MIN_SCORE_SCALE)
    model_scores = np.sort(((scores - thresholds) / scales).mean(axis=1))
    rejected_count = math.floor(round(false_rejection_rate * len(scores), 6))
    highest_rejected, lowest_accepted = model_scores[rejected_count - 1 : rejected_count + 1]
    shift = min((highest_rejected + lowest_accepted) / 2, lowest_accepted - _THRESHOLD_TOLERANCE)
    return list(zip((thresholds + shift * scales).tolist(), scales.tolist(), strict=True))


def _validate_chip_count(known_data: Dataset, parent: StoredModel, rate: float) -> None:
    """Raise unless `known_data` has enough chips for one of them to be rejected at `rate`."""
    chip_count, required_count = len(known_data.examples), math.ceil(round(1 / rate, 6))
    if chip_count < (required_count := max(required_count, _MIN_CHIP_COUNT)):
        hint = ", or raise `false_rejection_rate`" if chip_count >= _MIN_CHIP_COUNT else ""
        raise InvalidInputError(
            f"{known_data.root} holds {chip_count:,} chips of the classes of {parent.ref} "
            f"({', '.join(parent.manifest.classes)}), but a false-rejection rate of {rate:g} needs "
            f"at least {required_count:,}. Add chips of these classes{hint}."
        )


def _fit_calibrations(
    recognizer: Recognizer,
    data: Dataset,
    chips: Sequence[PreprocessedChip],
    thresholds: Sequence[tuple[float, float]],
) -> list[Calibration]:
    """Return each member's calibration, given its single-chip (threshold, scale) in `thresholds`.

    `chips` are those of `data`.
    """
    vehicles = data.group_by_vehicle()
    chip_labels = np.array(data.get_class_indices(recognizer.model.manifest.classes))
    labels = chip_labels[np.concatenate(vehicles)]
    # One call for all lengths, so that an image network runs only once per chip.
    tracks = [track for length in TRACK_LENGTHS for track in build_stream_tracks(vehicles, length)]
    packed = recognizer.compute_track_scores(chips, tracks).packed.swapaxes(0, 1)
    scores_by_member = map(Scores, packed.reshape(len(packed), len(TRACK_LENGTHS), len(labels), -1))
    weights = get_sample_weights(labels)
    return [
        Calibration(
            chips=TRACK_LENGTHS,
            temperature=tuple(
                fit_temperature(
                    logits, labels, independent_sample_count=len(labels), weights=weights
                )
                for logits in scores.logits
            ),
            threshold=extend_threshold(threshold, [*scores.in_distribution_score]),
            familiarity_scale=scale,
        )
        for scores, (threshold, scale) in zip(scores_by_member, thresholds, strict=True)
    ]


def _summarize_calibration(
    manifest: Manifest, parent_manifest: Manifest, data: Dataset, scores: Scores, rate: float
) -> CalibrationSummary:
    """Apply both manifests to the single-chip `scores` of `data`, as serving does."""
    labels = np.array([example.label for example in data.examples])
    is_known = np.isin(labels, manifest.classes)

    def recognize_chips(calibrated: Manifest) -> list[Recognition]:
        return compute_recognitions(calibrated, scores, [1] * len(labels))

    recognitions = recognize_chips(manifest)
    is_correct = labels == [recognition.most_probable_class for recognition in recognitions]
    is_rejected, was_rejected = (
        np.array([recognition.label is None for recognition in results])
        for results in (recognitions, recognize_chips(parent_manifest))
    )
    return CalibrationSummary(
        false_rejection_rate=rate,
        rejected_fraction=float(is_rejected[is_known].mean()),
        parent_rejected_fraction=float(was_rejected[is_known].mean()),
        accuracy=float(is_correct[is_known].mean()),
        unknown_classes={
            label: UnknownClassSummary(
                chips=int((labels == label).sum()),
                labelled_fraction=float(1 - is_rejected[labels == label].mean()),
            )
            for label in data.classes
            if label not in manifest.classes
        },
    )
