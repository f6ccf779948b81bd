"""The raw outputs of networks, and their fusion over a track."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True, eq=False)
class Scores[T: np.floating = np.float32]:
    """Uncalibrated logits and in-distribution scores, with any leading axes.

    Fusion and calibration treat both alike, so they are packed in one array.
    """

    packed: NDArray[T]
    """Shape (..., classes + 1): the logits, then the in-distribution score. Redis stores this."""

    @staticmethod
    def from_bytes(data: bytes, member_count: int, class_count: int) -> Scores:
        """View float32 `data` as scores with the leading axes (frames, members)."""
        return Scores(np.frombuffer(data, np.float32).reshape(-1, member_count, class_count + 1))

    @staticmethod
    def from_members(member_scores: Sequence[Scores]) -> Scores:
        """Stack one `Scores` per ensemble member, giving the leading axes (inputs, members)."""
        return Scores(np.array([scores.packed for scores in member_scores]).swapaxes(0, 1))

    @property
    def logits(self) -> NDArray[T]:
        """Shape (..., classes)."""
        return self.packed[..., :-1]

    @property
    def in_distribution_score(self) -> NDArray[T]:
        """Shape (...). It is higher for inputs that are more like the training data."""
        return self.packed[..., -1]


def fuse_scores(
    frame_scores: Scores[Any], tracks: Sequence[Sequence[int] | NDArray[np.intp]], window: int
) -> Scores:
    """Return the float32 mean of `frame_scores` over the last `window` frames of each track.

    `frame_scores` has one row per frame, and a track lists row indices, oldest first.
    """
    packed = np.ascontiguousarray(frame_scores.packed)  # `take` would copy it for every track
    sums = np.empty((len(tracks), packed.shape[1]), packed.dtype)
    for index, track in enumerate(tracks):
        np.add.reduce(packed.take(track[-window:], axis=0), out=sums[index])
    sums /= np.array([min(len(track), window) for track in tracks], packed.dtype)[:, np.newaxis]
    return Scores(sums.astype(np.float32, copy=False))
