"""The validation split, and the calibration that is fitted on it."""

from dataclasses import replace

import numpy as np
import pytest

from rangeline.shared.models.recognizer import Graph
from rangeline.training.data.splits import ValidationSet, split_dataset
from rangeline.training.export.calibration import calibrate_graph


def count_validation_chips(data, chip_count, fraction):
    """Split one vehicle with `chip_count` chips at evenly spaced azimuths."""
    example = data.examples[0]
    truths = (replace(example.truth, azimuth_deg=360 * i / chip_count) for i in range(chip_count))
    examples = tuple(replace(example, truth=truth) for truth in truths)
    split = split_dataset(replace(data, examples=examples), fraction, seed=0)
    assert len(split.training.examples) + len(split.validation.examples) == chip_count
    return len(split.validation.examples)


@pytest.mark.parametrize(("chip_count", "expected"), [(113, 17), (120, 18), (233, 36), (299, 48)])
def test_split_has_expected_validation_chip_count(chip_count, expected, sim_few):
    assert count_validation_chips(sim_few, chip_count, 0.15) == expected


@pytest.mark.parametrize("fraction", [0.05, 0.15, 0.5])
def test_split_holds_out_the_requested_fraction(fraction, sim_few):
    for chip_count in range(2, 300, 7):
        expected = np.ceil(fraction * chip_count)
        assert count_validation_chips(sim_few, chip_count, fraction) == pytest.approx(
            expected, 0.08
        )


@pytest.mark.parametrize("name", ["rlat", "sarnet"])
def test_score_scale_is_measured_on_single_chips(name, sim_store, sim_few):
    model = sim_store.open_model(name)
    member = model.manifest.members[0]
    graph = model.read_file(member.graph_file)
    validation_set = ValidationSet(sim_few, sim_few.classes, member.preprocessor)
    calibration = calibrate_graph(graph, validation_set).calibration
    inputs = [
        member.preprocessor.build_single_chip_input(chip)
        for chip in validation_set.preprocessed_chips
    ]
    median_score = np.median(Graph(graph).compute_scores(inputs).in_distribution_score)
    expected = median_score - calibration.threshold[0]
    assert calibration.familiarity_scale == pytest.approx(expected, abs=1e-4)
