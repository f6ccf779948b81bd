from dataclasses import replace

import numpy as np
import pytest

from rangeline.training.experiments.conditions import ANOMALOUS_CONDITIONS


def apply_condition(name, data):
    """Return the pixels of each chip before and after the condition `name`."""
    modified = ANOMALOUS_CONDITIONS[name](data, np.random.default_rng(0))
    return [
        (before.chip.pixels, after.chip.pixels)
        for before, after in zip(data.examples, modified.examples, strict=True)
    ]


def test_transposed_chip_swaps_range_and_cross_range(sim_few):
    for before, after in apply_condition("transposed", sim_few):
        np.testing.assert_array_equal(after, before.T)


def test_reflector_is_20_db_above_the_peak(sim_few):
    for before, after in apply_condition("bright reflector", sim_few):
        assert np.abs(after).max() / np.abs(before).max() == pytest.approx(10, abs=1)


def test_second_vehicle_is_off_centre_and_retains_the_first(sim_few):
    distances = []
    for before, after in apply_condition("second vehicle", sim_few):
        assert (np.abs(after) >= np.abs(before)).all()
        centroid = np.argwhere(after != before).mean(axis=0)
        distances.append(np.hypot(*(centroid - np.array(before.shape) // 2)))
    assert np.median(distances) == pytest.approx(24, abs=4)


@pytest.mark.parametrize("name", ANOMALOUS_CONDITIONS)
def test_anomaly_preserves_shape_and_type_of_mixed_chips(name, sim_few):
    first, last = sim_few.examples[0], sim_few.examples[-1]
    magnitudes = replace(last.chip, pixels=np.abs(last.chip.pixels[4:-5, 12:-12]), kind="magnitude")
    data = replace(sim_few, examples=(first, replace(last, chip=magnitudes)))
    for before, after in apply_condition(name, data):
        assert (after.shape, after.dtype) == (before.shape, before.dtype)
        assert not np.array_equal(after, before)
