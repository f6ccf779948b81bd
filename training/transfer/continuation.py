"""Continues training a stored member on its replayed training chips and on new ones."""

from collections import Counter
from dataclasses import replace
from typing import Final

import msgspec
import numpy as np

from rangeline.shared.errors import InvalidInputError
from rangeline.training.data import Dataset
from rangeline.training.data.stored_chips import (
    MAX_STORED_CHIP_COUNT,
    load_training_chips,
    select_balanced_subset,
)
from rangeline.training.export.model_builder import (
    RetrainedMember,
)
from rangeline.training.recipes import Augmentation
from rangeline.training.requests import Progress, ProgressCallback
from rangeline.training.trainer.batches import BatchSampler
from rangeline.training.trainer.loop import TrainingStage
from rangeline.training.trainer.pipeline import (
    build_network_artifacts,
    build_serving_graph,
)
from rangeline.training.trainer.resources import manage_resources
from rangeline.training.transfer.calibration_transfer import transfer_calibration
from rangeline.training.transfer.parents import ParentMember
from rangeline.training.transfer.restoration import extend_head, restore_network

MAX_SCARCE_CHIP_COUNT: Final = 50
"""A class with at most this many chips does not cover every aspect."""

_LEARNING_RATE_FACTOR: Final = 0.3
_NEW_CHIP_WEIGHT: Final = 0.5
"""The new chips of a class are repeated until they are about this multiple of its replayed ones."""


class MemberTrainer:
    """Holds the network of one member while it is trained further."""

    def __init__(self, parent: ParentMember, on_progress: ProgressCallback) -> None:
        self.parent, self._on_progress = parent, on_progress
        self.architecture = parent.restore_architecture()
        self.network = restore_network(parent)
        self.classes = parent.model.manifest.classes
        training_data = load_training_chips(parent.model, parent.member)
        self.replay_data = select_balanced_subset(training_data, MAX_STORED_CHIP_COUNT)
        self._data = self.replay_data

    def train_on_chips(
        self,
        new_data: Dataset,
        *,
        stage: str,
        step_count: int,
        seed: int,
        augmentation: Augmentation | None = None,
    ) -> None:
        """Train for about `step_count` steps on the replayed chips and `new_data`.

        A class that the network lacks extends its head. A chip of `new_data` replaces its replayed
        copy, and `new_data` replaces that of an earlier call. `augmentation` overrides the recipe.
        """
        new_data = select_balanced_subset(new_data, MAX_STORED_CHIP_COUNT)
        self._data = self._merge_with_replay(new_data)
        recipe = self.architecture.recipe
        recipe = msgspec.structs.replace(
            recipe,
            seed=seed,
            learning_rate=_LEARNING_RATE_FACTOR * recipe.learning_rate,
            schedule="cosine",
            warmup=0.1,
            keep="last",
            training_share=1.0,
            sequences=recipe.sequences if self._data.has_azimuth else "stream",
            augmentation=augmentation or recipe.augmentation,
        )
        architecture = replace(self.architecture, recipe=recipe)
        with manage_resources(architecture, self.network):
            if self._data.classes != self.classes:
                self.network = extend_head(self.network, architecture, self.classes, self._data)
                self.classes = self._data.classes
            data = _mirror_scarce_classes(_repeat_new_chips(self._data, len(new_data.examples)))
            batches = BatchSampler(architecture, data, self.classes)
            TrainingStage(
                name=stage,
                recipe=msgspec.structs.replace(
                    recipe, epochs=max(round(step_count / len(batches)), 1)
                ),
                batches=batches,
                validation_set=None,
                checkpoint=None,
                on_progress=self._on_progress,
            ).train_network(self.network)

    def export_member(self) -> RetrainedMember:
        """Export and calibrate the current network."""
        self._on_progress(Progress(stage="exporting"))
        with manage_resources(self.architecture, self.network):
            reference_data = _mirror_scarce_classes(self._data)
            graph = build_serving_graph(self.architecture, self.network, reference_data)
        calibration = transfer_calibration(self.parent, graph, self.classes, self.replay_data)
        artifacts = build_network_artifacts(self.architecture, self.network, graph, self._data)
        return RetrainedMember(
            artifacts=artifacts, calibration=calibration, recipe=self.parent.recipe
        )

    def _merge_with_replay(self, new_data: Dataset) -> Dataset:
        """Return the replayed chips that are not in `new_data`, followed by `new_data`."""
        fingerprints = {example.fingerprint for example in new_data.examples}
        replayed = [
            example
            for example in self.replay_data.examples
            if example.fingerprint not in fingerprints
        ]
        data = replace(new_data, examples=(*replayed, *new_data.examples))
        if lost_classes := sorted(set(self.classes) - set(data.classes)):
            raise InvalidInputError(
                f"{new_data.root} gives another label to every training chip of the class "
                f"{lost_classes[0]!r}. To rename or merge classes, train a new model."
            )
        return data


def _mirror_scarce_classes(data: Dataset) -> Dataset:
    """Add a copy, flipped in cross-range, of each image of a class that has few chips.

    Vehicles are nearly symmetric, so this doubles the aspects of such a class.
    """
    counts = Counter(example.label for example in data.examples)
    mirrored = [
        replace(
            example,
            chip=replace(example.chip, pixels=example.chip.pixels[:, ::-1].copy()),
            truth=replace(example.truth, azimuth_deg=azimuth_deg and -azimuth_deg % 360),
        )
        for example in data.examples
        for azimuth_deg in [example.truth.azimuth_deg]
        if counts[example.label] <= MAX_SCARCE_CHIP_COUNT and example.chip.kind != "profiles"
    ]
    return replace(data, examples=(*data.examples, *mirrored))


def _repeat_new_chips(data: Dataset, new_chip_count: int) -> Dataset:
    """Repeat the last `new_chip_count` chips of `data`, so that replay does not outweigh them.

    `BatchSampler` balances the classes, but not the chips within one.
    """
    labels = [example.label for example in data.examples]
    replayed_count = len(labels) - new_chip_count
    replayed_counts, new_counts = Counter(labels[:replayed_count]), Counter(labels[replayed_count:])
    repeat_counts = [1] * replayed_count + [
        max(round(_NEW_CHIP_WEIGHT * replayed_counts[label] / new_counts[label]), 1)
        for label in labels[replayed_count:]
    ]
    return data.select_examples(np.arange(len(labels)).repeat(repeat_counts).tolist())
