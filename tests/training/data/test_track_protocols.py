from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangeline.shared.chips import GroundTruth
from rangeline.shared.errors import InvalidInputError
from rangeline.training.data.splits import split_dataset
from rangeline.training.data.track_protocols import (
    build_block_tracks,
    build_set_tracks,
    build_stream_tracks,
)


def remove_azimuth(data):
    return replace(
        data, examples=tuple(replace(example, truth=GroundTruth()) for example in data.examples)
    )


def test_stream_tracks_start_at_every_chip_and_wrap_around():
    assert build_stream_tracks([[5, 6, 7], [9]], 2) == [[5, 6], [6, 7], [7, 5], [9, 9]]


@given(st.integers(1, 40), st.integers(1, 32))
def test_set_tracks_sample_chips_without_replacement(chip_count, length):
    vehicles = [list(range(chip_count)), [100, 101]]
    tracks = build_set_tracks(vehicles, length)
    assert tracks == build_set_tracks(vehicles, length)
    assert [track[0] for track in tracks] == [*range(chip_count), 100, 101]
    for track in tracks[:chip_count]:
        assert (len(track), len(set(track))) == (length, min(length, chip_count))
        assert max(track) < chip_count


def test_block_tracks_take_one_profile_per_consecutive_azimuth_block(sim_train):
    tracks = np.array(build_block_tracks(sim_train, [10] * len(sim_train.examples), 32))
    assert sorted(tracks[:, 0]) == list(range(10 * len(sim_train.examples)))
    labels = np.array([example.label for example in sim_train.examples])[tracks // 10]
    assert (labels == labels[:, :1]).all()
    azimuths = np.array([example.truth.azimuth_deg for example in sim_train.examples])[tracks // 10]
    steps = np.diff(azimuths // 7.2) % 50
    assert steps.min() == 1
    assert np.mean(steps == 1) > 0.9  # The other steps skip an empty block.


def test_block_tracks_require_azimuth(sim_few):
    with pytest.raises(InvalidInputError, match="Use `sets`"):
        build_block_tracks(remove_azimuth(sim_few), [1] * 24, 4)


def test_validation_split_holds_out_twelve_sectors_per_vehicle(sim_train):
    split = split_dataset(sim_train, 1 / 3, seed=3)
    assert sorted(
        example.path for example in split.training.examples + split.validation.examples
    ) == sorted(example.path for example in sim_train.examples)
    azimuths = np.array([example.truth.azimuth_deg for example in split.validation.examples])
    sectors = azimuths.reshape(4, 12, 2)
    assert (np.diff(sectors) % 360 < 10).all()
    assert (np.abs(np.diff(sectors[..., 0]) % 360 - 30) < 5).all()


def test_validation_split_without_azimuth_is_seeded_and_stratified(sim_train):
    data = remove_azimuth(sim_train)
    first, repeated, other = (
        split_dataset(data, 0.25, seed).validation.examples for seed in (0, 0, 1)
    )
    assert first == repeated != other
    assert [example.label for example in first] == [
        label for label in data.classes for _ in range(18)
    ]
