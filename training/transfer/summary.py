"""The record of how a model was derived from its parent. Imports no torch."""

from collections import Counter
from typing import Final

import msgspec

from rangeline.shared.models import StoredModel
from rangeline.training.data import Dataset
from rangeline.training.data.stored_chips import read_training_fingerprints

SUMMARY_FILE: Final = "derivation.json"


class UnknownClassSummary(msgspec.Struct, frozen=True, kw_only=True):
    chips: int
    labelled_fraction: float
    """The fraction of its chips to which the calibrated model gives a label, necessarily wrong."""


class CalibrationSummary(msgspec.Struct, frozen=True, kw_only=True):
    """Single-chip results on the calibration data."""

    false_rejection_rate: float
    """The requested rate."""
    rejected_fraction: float
    parent_rejected_fraction: float
    accuracy: float
    unknown_classes: dict[str, UnknownClassSummary]
    """The classes that the model lacks, which are excluded from the fit."""


class DerivationSummary(msgspec.Struct, frozen=True, kw_only=True):
    """The result of a derivation. The model stores it, so a retried job reports the same."""

    parent: str
    data: str
    data_fingerprint: str
    chips: int
    """The number of chips that were read."""
    skipped: dict[str, int]
    """The number of skipped files, by reason."""
    seen_in_training: int
    """The number of these chips that are in the parent's training set."""
    used_chips: dict[str, int]
    """The number of chips that were used, by class. After `adapt` they are model-labelled."""
    new_classes: tuple[str, ...] = ()
    steps: int | None = None
    seed: int | None = None
    calibration: CalibrationSummary | None = None


def summarize_derivation(
    parent: StoredModel, data: Dataset, used_data: Dataset
) -> DerivationSummary:
    """Return the common fields. `data` was read, and its labelled subset `used_data` was used."""
    fingerprints = read_training_fingerprints(parent)
    counts = Counter(example.label for example in used_data.examples)
    return DerivationSummary(
        parent=parent.ref,
        data=str(data.root.absolute()),
        data_fingerprint=data.fingerprint,
        chips=len(data.examples),
        skipped=dict(data.skipped),
        seen_in_training=sum(example.fingerprint in fingerprints for example in data.examples),
        used_chips=dict(sorted(counts.items())),
        new_classes=tuple(sorted(counts.keys() - set(parent.manifest.classes))),
    )


def read_derivation_summary(model: StoredModel) -> DerivationSummary:
    """Return the summary of `model`, which must have a parent."""
    return msgspec.json.decode(model.read_file(SUMMARY_FILE), type=DerivationSummary)
