"""Loads and validates the chips from which a model is derived. Imports no torch."""

from dataclasses import replace
from pathlib import Path
from typing import Final

import numpy as np

from rangeline.shared.chips import Chip
from rangeline.shared.errors import InvalidInputError, prefix_errors
from rangeline.shared.models import StoredModel
from rangeline.shared.preprocessing.centring import crop_centre
from rangeline.training.data import Dataset, describe_skipped, load_dataset, normalize_class_name
from rangeline.training.data.dataset import load_unlabelled_dataset
from rangeline.training.requests import (
    AdaptationRequest,
    DerivationRequest,
    Progress,
    ProgressCallback,
)

_SEARCH_SIDE: Final = 80
_TARGET_SIDE: Final = 7
_MIN_TARGET_CONTRAST: Final = 2.3
"""In MSTAR's chips, vehicles have at least 2.4, and over 90% of the clutter has less than 2.1."""


def load_new_chips(
    request: DerivationRequest, parent: StoredModel, on_progress: ProgressCallback
) -> Dataset:
    """Load the request's chips, with known classes spelled as in `parent`.

    Raises `InvalidInputError` if `parent` cannot use one of them, or if most have no target.
    Unlabelled chips may be mostly clutter, which the caller must exclude.
    """
    on_progress(Progress(stage="loading"))
    manifest, root = parent.manifest, Path(request.data)
    if isinstance(request, AdaptationRequest):
        data = load_unlabelled_dataset(root, request.reading, manifest.reading, request.selection)
    else:
        data = load_dataset(
            root,
            request.reading,
            manifest.reading,
            selection=request.selection,
            expected_classes=manifest.classes,
        )
    note = f"Read {len(data.examples):,} chips. {describe_skipped(data.skipped)}"
    on_progress(Progress(stage="loading", note=note.strip()))

    for example in data.examples:
        with prefix_errors(example.path):
            manifest.crop_chip(example.chip)
    if isinstance(request, AdaptationRequest):
        return data
    clutter_paths = [example.path for example in data.examples if not has_target(example.chip)]
    if 2 * len(clutter_paths) > len(data.examples):
        raise InvalidInputError(
            f"{len(clutter_paths):,} of the {len(data.examples):,} chips in {root}, such as "
            f"{clutter_paths[0].name}, hold only clutter. Provide chips that are centred on "
            "vehicles, and check `reading.scaling`."
        )
    spellings = {normalize_class_name(label): label for label in manifest.classes}
    examples = (
        replace(example, label=spellings.get(normalize_class_name(example.label), example.label))
        for example in data.examples
    )
    return replace(data, examples=tuple(examples))


def has_target(chip: Chip) -> bool:
    """Return whether a region near the centre of `chip` is much brighter than its clutter.

    The test is independent of any model, which may reject every chip from new conditions.
    Precomputed HRRPs have too little contrast for it, and always pass.
    """
    if chip.kind == "profiles":
        return True
    rows, columns = (min(side, _SEARCH_SIDE) for side in chip.pixels.shape)
    amplitudes = np.abs(crop_centre(chip.pixels, rows, columns))
    for axis in 0, 1:
        windows = np.lib.stride_tricks.sliding_window_view(amplitudes, _TARGET_SIDE, axis)
        amplitudes = windows.mean(axis=-1)
    return bool(amplitudes.max() > _MIN_TARGET_CONTRAST * np.median(amplitudes))
