"""Protocols that assemble a dataset's chips or profiles into tracks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Final

import numpy as np

from rangeline.shared.errors import InvalidInputError
from rangeline.training.data import Dataset

type Track = list[int]
"""The indices of a track's chips or profiles, oldest first."""

TRACK_LENGTHS: Final = (1, 2, 4, 8, 16, 32)
_AZIMUTH_BLOCK_COUNT: Final = 50


def build_stream_tracks(sequences: Sequence[Sequence[int]], length: int) -> list[Track]:
    """Return a track of `length` consecutive chips from each chip, wrapping around at the end.

    Each of `sequences` is a list of chip indices, such as one vehicle's in azimuth order.
    """
    return [
        [sequence[(start + offset) % len(sequence)] for offset in range(length)]
        for sequence in sequences
        for start in range(len(sequence))
    ]


def build_set_tracks(vehicles: Sequence[Sequence[int]], length: int, seed: int = 0) -> list[Track]:
    """Return a track for each chip: that chip, then `length` - 1 random chips of the same vehicle.

    Each of `vehicles` is a list of chip indices. Sampling is without replacement, so a chip repeats
    only if the vehicle has fewer than `length` chips.
    """
    rng = np.random.default_rng([seed, length])
    tracks = []
    for chips in vehicles:
        for start in range(len(chips)):
            sampled = 1 + rng.choice(len(chips) - 1, min(length, len(chips)) - 1, replace=False)
            offsets = np.resize([0, *sampled], length)
            tracks.append([chips[(start + offset) % len(chips)] for offset in offsets])
    return tracks


def build_block_tracks(data: Dataset, profile_counts: Sequence[int], length: int) -> list[Track]:
    """Return tracks of one profile from each of `length` consecutive 7.2° azimuth blocks.

    This is the RLAT paper's Algorithm 2. Chip `i` has `profile_counts[i]` profiles. A track indexes
    the concatenation of all chips' profiles, and one track starts at every profile. Empty blocks
    are skipped, and a block with fewer profiles than the first is cycled.
    """
    if not data.has_azimuth:
        raise InvalidInputError(
            f"protocol `blocks` requires the azimuth of every chip, but the files in {data.root} "
            "do not record it. Use `sets` or `stream`."
        )
    offsets = np.cumsum([0, *profile_counts]).tolist()
    tracks = []
    for chips in data.group_by_vehicle():
        profiles_by_block: defaultdict[int, list[int]] = defaultdict(list)
        for chip in chips:
            azimuth_deg = (data.examples[chip].truth.azimuth_deg or 0.0) % 360
            block_index = int(azimuth_deg * _AZIMUTH_BLOCK_COUNT / 360)
            profiles_by_block[block_index] += range(offsets[chip], offsets[chip + 1])
        blocks = [profiles_by_block[index] for index in sorted(profiles_by_block)]
        for start, first_block in enumerate(blocks):
            window = [blocks[(start + step) % len(blocks)] for step in range(length)]
            tracks += [
                [block[row % len(block)] for block in window] for row in range(len(first_block))
            ]
    return tracks
