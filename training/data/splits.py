"""The validation split, which alone selects weights, temperatures and rejection thresholds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from rangeline.shared.chips import Floats
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.preprocessing import Preprocessor
from rangeline.training.data import Dataset
from rangeline.training.data.augmentation import Augmenter
from rangeline.training.data.class_balance import get_sample_weights
from rangeline.training.data.track_protocols import Track, build_stream_tracks
from rangeline.training.recipes import Augmentation

_SECTOR_COUNT: Final = 12
VALIDATION_AUGMENTATION: Final = Augmentation(shift=3, clutter=0.3, fading=0.2, scatterers=2)
"""Independent of the recipe, so that the validation accuracies of recipes are comparable."""

_EQUAL_SECTOR_TOLERANCE: Final = 0.08
"""Relative error in the validation chip count accepted so that every aspect has equal weight."""
_TARGET_VIEW_COUNT: Final = 800
_MAX_VIEWS_PER_CHIP: Final = 8


@dataclass(frozen=True, kw_only=True, slots=True)
class DatasetSplit:
    training: Dataset
    validation: Dataset


def split_dataset(data: Dataset, validation_fraction: float, seed: int) -> DatasetSplit:
    """Hold out about `validation_fraction` of each vehicle's chips, in narrow azimuth sectors.

    Chips at adjacent azimuths are near duplicates, so holding out single chips would overestimate
    accuracy. If `data` has no azimuths, the chips are sampled at random.
    """
    rng = np.random.default_rng(seed)
    validation_indices: list[int] = []
    for chip_indices in data.group_by_vehicle():
        validation_count = min(
            math.ceil(validation_fraction * len(chip_indices)), len(chip_indices) - 1
        )
        if not validation_count:
            continue
        if data.has_azimuth:
            sector_sizes = _get_sector_sizes(validation_count)
            arcs = np.array_split(
                np.roll(chip_indices, rng.integers(len(chip_indices))), len(sector_sizes)
            )
            for arc, sector_size in zip(arcs, sector_sizes, strict=True):
                validation_indices += arc[:sector_size].tolist()
        else:
            validation_indices += rng.choice(chip_indices, validation_count, replace=False).tolist()

    validation = data.select_examples(validation_indices)
    if absent_classes := sorted(set(data.classes) - set(validation.classes)):
        raise InvalidInputError(
            f"{data.root}: class {absent_classes[0]!r} has too few chips for a validation split. "
            "Provide at least two chips of one vehicle, or exclude the class."
        )
    training = data.select_examples(
        sorted(set(range(len(data.examples))) - set(validation_indices))
    )
    return DatasetSplit(training=training, validation=validation)


def _get_sector_sizes(chip_count: int) -> list[int]:
    """Divide `chip_count` chips among the sectors, equally if that is within the tolerance."""
    sector_count = min(_SECTOR_COUNT, chip_count)
    equal_size = round(chip_count / sector_count)
    if abs(equal_size * sector_count - chip_count) <= _EQUAL_SECTOR_TOLERANCE * chip_count:
        return [equal_size] * sector_count
    return np.diff(np.arange(sector_count + 1) * chip_count // sector_count).tolist()


class ValidationSet:
    """Preprocessed views of the validation chips: view 0 is unmodified, the others are augmented.

    View `v` of chip `c` has index `v * chip_count + c` in `preprocessed_chips`, `labels` and
    `weights`.
    """

    def __init__(self, data: Dataset, classes: Sequence[str], preprocessor: Preprocessor) -> None:
        self.data, self.preprocessor = data, preprocessor
        self.chip_count = len(data.examples)
        self.view_count = min(max(_TARGET_VIEW_COUNT // self.chip_count, 2), _MAX_VIEWS_PER_CHIP)
        augmenter = Augmenter(data.examples, preprocessor, VALIDATION_AUGMENTATION)
        rng = np.random.default_rng(0)
        self.preprocessed_chips: list[Floats] = [
            preprocessor.preprocess_chip(example.chip) for example in data.examples
        ]
        for _ in range(self.view_count - 1):
            self.preprocessed_chips += augmenter.sample_inputs(rng)
        self.labels = np.tile(data.get_class_indices(classes), self.view_count)
        self.weights = get_sample_weights(self.labels)
        """Weight of each view in a metric, so that a minority class counts as much as another."""

    def build_tracks(self, length: int) -> list[Track]:
        """Return a track of `length` view indices that starts at each view, in azimuth order.

        After a full revolution, a track continues with the next view of each chip.
        """
        view_indices_by_vehicle = [
            [
                view * self.chip_count + chip_index
                for view in range(self.view_count)
                for chip_index in chip_indices
            ]
            for chip_indices in self.data.group_by_vehicle()
        ]
        return build_stream_tracks(view_indices_by_vehicle, length)
