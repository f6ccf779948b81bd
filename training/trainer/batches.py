"""Samples the augmented training batches of an epoch."""

import math
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rangeline.shared.chips import Floats
from rangeline.shared.preprocessing import ProfilePreprocessor, get_uniform_indices
from rangeline.training.architectures import Architecture
from rangeline.training.data import Dataset
from rangeline.training.data.augmentation import Augmenter
from rangeline.training.data.class_balance import (
    get_class_margins,
    get_oversampled_indices,
    is_imbalanced,
    sample_equally_by_class,
)
from rangeline.training.data.track_protocols import build_block_tracks

_TRACK_LENGTH_PROBABILITIES: Final = {1: 0.6, 2: 0.15, 4: 0.1, 8: 0.05, 16: 0.05, 32: 0.05}
"""Probability of each track length in chips. Single chips are the hardest and cheapest case."""
_STRIDES: Final = (-5, -2, -1, -1, 1, 1, 2, 5)
"""Steps in azimuth order between frames, for targets that rotate either way at various rates."""


class Batch(NamedTuple):
    inputs: Floats
    labels: NDArray[np.intp]
    outlier_fractions: Floats
    """For each input, the fraction of its chips that are synthetic outliers."""


class BatchSampler:
    """Samples epochs in which one track starts at each chip or, for `blocks`, at each profile.

    If the classes are imbalanced, an epoch instead has equally many tracks of each class.
    """

    def __init__(self, architecture: Architecture, data: Dataset, classes: Sequence[str]) -> None:
        recipe, self._preprocessor = architecture.recipe, architecture.preprocessor
        chip_labels = np.array(data.get_class_indices(classes))
        self._is_imbalanced = is_imbalanced(chip_labels)
        self.class_margins = get_class_margins(chip_labels)
        # Each copy of a minority chip is augmented independently. Copies are adjacent in azimuth
        # order, so the aspect span of a track does not reveal the size of its class.
        data = data.select_examples(get_oversampled_indices(chip_labels).tolist())
        self._augmenter = Augmenter(data.examples, self._preprocessor, recipe.augmentation)
        self._labels = np.array(data.get_class_indices(classes))
        self._vehicle_positions = {
            index: (vehicle_indices, position)
            for vehicle_indices in data.group_by_vehicle()
            for position, index in enumerate(vehicle_indices)
        }
        self._blocks = None
        if self._preprocessor.input_kind == "sequence" and recipe.sequences == "blocks":
            profiles_per_step = self._preprocessor.profiles_per_step
            step_counts = [
                len(self._preprocessor.preprocess_chip(example.chip)) // profiles_per_step
                for example in data.examples
            ]
            self._step_size = profiles_per_step * self._preprocessor.rows
            length = self._preprocessor.sequence_step_count
            self._blocks = np.array(build_block_tracks(data, step_counts, length))
            self._block_chips = np.arange(len(step_counts)).repeat(step_counts)[self._blocks]
            self._labels = self._labels[self._block_chips[:, 0]]
        order = np.random.default_rng(recipe.seed).permutation(len(self._labels))
        selected_starts = np.sort(order[: math.ceil(recipe.training_share * len(order))])
        self._starts = np.resize(selected_starts, len(order))
        self.batch_size = min(recipe.batch_size, len(self._labels))
        self._batch_count = math.ceil(len(self._labels) / self.batch_size)

    def __len__(self) -> int:
        return self._batch_count

    def sample_epoch(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Augment every chip anew and yield one epoch of shuffled batches."""
        is_outlier = self._augmenter.sample_outlier_mask(rng)
        preprocessed_chips = self._augmenter.sample_inputs(rng, is_outlier)
        starts = self._starts
        if self._is_imbalanced:
            starts = sample_equally_by_class(starts, self._labels, rng)
        preprocessor = self._preprocessor
        if self._blocks is not None:
            steps = np.concatenate(preprocessed_chips).reshape(-1, self._step_size)
        # Split evenly, because batch normalisation is unstable on a final batch of one chip.
        for batch in np.array_split(rng.permutation(starts), self._batch_count):
            if preprocessor.input_kind == "image":
                tracks = batch[:, np.newaxis]
                inputs = np.array([preprocessed_chips[index] for index in batch])
            elif self._blocks is not None:
                tracks = self._block_chips[batch]
                inputs = steps[self._blocks[batch]].reshape(len(batch), -1, preprocessor.rows)
            else:
                tracks = self._sample_tracks(batch, rng)
                inputs = _build_sequences(preprocessor, preprocessed_chips, tracks)
            outlier_fractions = is_outlier[tracks].mean(axis=1, dtype=np.float32)
            yield Batch(inputs, self._labels[batch], outlier_fractions)

    def _sample_tracks(
        self, starts: NDArray[np.intp], rng: np.random.Generator
    ) -> NDArray[np.intp]:
        """Return chip indices (batch, length) of tracks that begin at the chips `starts`.

        The batch has one random track length, and each track has a random stride.
        """
        track_length = rng.choice(
            list(_TRACK_LENGTH_PROBABILITIES), p=list(_TRACK_LENGTH_PROBABILITIES.values())
        )
        tracks = []
        for start, stride in zip(starts, rng.choice(_STRIDES, len(starts)).tolist(), strict=True):
            vehicle_indices, position = self._vehicle_positions[start]
            tracks.append(
                [
                    vehicle_indices[(position + step * stride) % len(vehicle_indices)]
                    for step in range(track_length)
                ]
            )
        return np.array(tracks)


def _build_sequences(
    preprocessor: ProfilePreprocessor,
    preprocessed_chips: Sequence[Floats],
    tracks: NDArray[np.intp],
) -> Floats:
    """Return the inputs (batch, profile, range) of `tracks`, subsampled to a common length."""
    sequences = [
        preprocessor.build_sequence([preprocessed_chips[index] for index in track])
        for track in tracks.tolist()
    ]
    min_length = min(map(len, sequences))
    return np.array(
        [
            sequence
            if len(sequence) == min_length
            else sequence[get_uniform_indices(len(sequence), min_length)]
            for sequence in sequences
        ]
    )
