"""Calibrates a retrained network without held-out chips. Imports no torch.

Every replayed chip was trained on, so a threshold fitted to them would be too strict. The parent
has the same bias on them, and a calibration from held-out chips. Both networks therefore score the
same augmented views, and the parent's calibration is mapped from its scores to the new ones.
"""

import math
from collections.abc import Sequence
from typing import Final

import msgspec
import numpy as np

from rangeline.shared.chips import Floats
from rangeline.shared.models import Calibration
from rangeline.shared.models.recognizer import Graph
from rangeline.shared.preprocessing import Preprocessor
from rangeline.training.data import Dataset
from rangeline.training.data.augmentation import Augmenter
from rangeline.training.data.splits import VALIDATION_AUGMENTATION
from rangeline.training.data.stored_chips import select_balanced_subset
from rangeline.training.data.track_protocols import build_stream_tracks
from rangeline.training.export.calibration import extend_threshold, fit_temperature
from rangeline.training.recipes import FALSE_REJECTION_RATE
from rangeline.training.transfer.parents import ParentMember
from rangeline.training.transfer.recalibration import fit_thresholds

_VIEW_COUNT: Final = 1500
_TRACK_CHIP_COUNT: Final = 200
_VIEW_SEED: Final = 1
"""Differs from the seed of the augmented reference embeddings, which the views must not repeat."""


def transfer_calibration(
    parent: ParentMember, graph: bytes, classes: Sequence[str], replay_data: Dataset
) -> Calibration:
    """Return the calibration for `graph`, a descendant of `parent` with logits for `classes`."""
    preprocessor, calibration = parent.member.preprocessor, parent.member.calibration
    data = select_balanced_subset(replay_data, _VIEW_COUNT)
    augmenter = Augmenter(data.examples, preprocessor, VALIDATION_AUGMENTATION)
    rng, views_per_chip = np.random.default_rng(_VIEW_SEED), _VIEW_COUNT / len(data.examples)
    inputs = [
        preprocessor.build_single_chip_input(view)
        for _ in range(math.ceil(views_per_chip))
        for view in augmenter.sample_inputs(rng)
    ]

    def fit_to_views(graph: bytes, classes: Sequence[str]) -> tuple[float, float, float]:
        scores = Graph(graph).compute_scores(inputs)
        labels = np.resize(data.get_class_indices(classes), len(inputs))
        temperature = fit_temperature(
            scores.logits, labels, independent_sample_count=len(data.examples)
        )
        member_scores = scores.in_distribution_score[:, np.newaxis]
        [(threshold, scale)] = fit_thresholds(member_scores, FALSE_REJECTION_RATE)
        return temperature, threshold, scale

    old_temperature, old_threshold, old_scale = fit_to_views(
        parent.model.read_file(parent.member.graph_file), parent.model.manifest.classes
    )
    new_temperature, new_threshold, new_scale = fit_to_views(graph, classes)
    return msgspec.structs.replace(
        calibration,
        temperature=tuple(
            temperature * new_temperature / old_temperature
            for temperature in calibration.temperature
        ),
        threshold=calibration.threshold
        and extend_threshold(
            new_threshold + (calibration.threshold[0] - old_threshold) * new_scale / old_scale,
            _score_tracks(graph, preprocessor, replay_data, calibration.chips),
        ),
        familiarity_scale=calibration.familiarity_scale * new_scale / old_scale,
    )


def _score_tracks(
    graph: bytes, preprocessor: Preprocessor, data: Dataset, lengths: Sequence[int]
) -> list[Floats]:
    """Return, for each of `lengths`, the in-distribution scores of tracks of a subset of `data`."""
    data = select_balanced_subset(data, _TRACK_CHIP_COUNT)
    chips = [preprocessor.preprocess_chip(example.chip) for example in data.examples]
    score_tracks = Graph(graph).build_track_scorer(preprocessor, chips)
    vehicles = data.group_by_vehicle()
    return [
        score_tracks(build_stream_tracks(vehicles, length)).in_distribution_score
        for length in lengths
    ]
