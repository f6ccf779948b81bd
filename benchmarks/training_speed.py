"""CPU time for `rlat` and `rlat-paper` to reach 99% under `blocks`, at length 32.

    python benchmarks/training_speed.py mstar3/train mstar3/test

Each is retrained with its default recipe and increasing step counts until it reaches the target.
The time is that of the last attempt: preprocessing and training, without file reads or scoring.
"""

import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count, islice
from pathlib import Path
from statistics import median
from typing import override

import numpy as np
import torch

from rangeline.training.architectures import ARCHITECTURES, Architecture
from rangeline.training.data import Dataset, load_dataset
from rangeline.training.data.preprocessor_fit import fit_preprocessor
from rangeline.training.data.track_protocols import build_block_tracks
from rangeline.training.networks.base import Network
from rangeline.training.requests import ignore_progress
from rangeline.training.trainer.batches import Batch, BatchSampler
from rangeline.training.trainer.loop import TrainingStage
from rangeline.training.trainer.optimization import build_network
from rangeline.training.trainer.resources import manage_resources

TARGET_ACCURACY = 0.99
SEEDS = (0, 1, 2)
STEP_COUNTS = [round(8 * 2 ** (index / 2)) for index in range(16)]


class CountedBatches(BatchSampler):
    """One epoch of exactly `step_count` steps: `rlat-paper` reaches the target within its first."""

    step_count: int

    def __len__(self) -> int:
        return self.step_count

    @override
    def sample_epoch(self, rng: np.random.Generator) -> Iterator[Batch]:
        epochs = (BatchSampler.sample_epoch(self, rng) for _ in count())
        return islice(chain.from_iterable(epochs), self.step_count)


def train_for_steps(architecture: Architecture, data: Dataset, step_count: int) -> Network:
    batches = CountedBatches(architecture, data, data.classes)
    batches.step_count = step_count
    stage = TrainingStage(
        name="training",
        recipe=architecture.recipe,
        batches=batches,
        validation_set=None,
        checkpoint=None,
        on_progress=ignore_progress,
    )
    network = build_network(architecture, len(data.classes))
    with manage_resources(architecture, network):
        stage.train_network(network)
    return network


def measure_time_to_accuracy(architecture: Architecture, training: Dataset, test: Dataset) -> float:
    """Return the CPU seconds of the shortest training that reaches `TARGET_ACCURACY`."""
    preprocessor = fit_preprocessor(training, architecture.preprocessor)
    architecture = replace(architecture, preprocessor=preprocessor)
    assert preprocessor.input_kind == "sequence"
    preprocessed_chips = np.array(
        [preprocessor.preprocess_chip(example.chip) for example in test.examples]
    )
    steps = preprocessed_chips.reshape(-1, preprocessor.profiles_per_step, preprocessor.rows)
    steps_per_chip = len(steps) // len(preprocessed_chips)
    # As many tracks as chips: those that start at a chip's other profiles are near copies.
    tracks = np.array(build_block_tracks(test, [steps_per_chip] * len(test.examples), 32))
    tracks = tracks[::steps_per_chip]
    sequences = np.array([preprocessor.build_sequence(list(steps[track])) for track in tracks])
    labels = np.array(test.get_class_indices(training.classes))[tracks[:, 0] // steps_per_chip]
    for step_count in STEP_COUNTS:
        started = time.process_time()
        network = train_for_steps(architecture, training, step_count)
        seconds = time.process_time() - started
        with torch.no_grad():
            logits = torch.cat([network(x) for x in torch.from_numpy(sequences).split(32)])
        if (accuracy := np.mean(logits.argmax(dim=1).numpy() == labels)) >= TARGET_ACCURACY:
            print(f"  {step_count} steps, {seconds:.1f} s, {accuracy:.2%}", flush=True)
            return seconds
    return float("inf")


def main(training_directory: str, test_directory: str) -> None:
    training = load_dataset(Path(training_directory))
    test = load_dataset(Path(test_directory), purpose="test")
    for name in "rlat", "rlat-paper":
        architectures = (
            ARCHITECTURES[name].apply_recipe_overrides({"seed": seed, "epochs": 1})
            for seed in SEEDS
        )
        seconds = [
            measure_time_to_accuracy(architecture, training, test) for architecture in architectures
        ]
        print(f"{name}: {median(seconds):.1f} CPU s, the median of {len(SEEDS)} seeds")


if __name__ == "__main__":
    main(*sys.argv[1:])
