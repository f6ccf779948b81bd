"""Conversion of chips to single-channel images, for convolutional networks."""

from typing import Annotated, Final, Literal, Self

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from rangeline.shared.chips import ChipKind, Floats, Pixels
from rangeline.shared.preprocessing.base import BasePreprocessor

_CLIPPED_FRACTION: Final = 0.03


class ImagePreprocessor(BasePreprocessor, frozen=True, kw_only=True, tag="image"):
    """Converts a chip to its clipped, power-law compressed amplitude, shape (1, rows, columns)."""

    trained_on: ChipKind = "magnitude"
    clip: Annotated[float, Meta(ge=0, le=0.5)] = _CLIPPED_FRACTION
    """The fraction of pixels, brightest first, whose amplitude is clipped."""
    exponent: Annotated[float, Meta(gt=0, le=2)] = 0.5
    standardize: bool = True
    """Whether to normalise to zero mean and unit variance, rather than to a peak of 1."""
    history: Annotated[int, Meta(ge=1, le=256)] = 32
    """The number of a track's latest chips whose scores are averaged."""

    @property
    def input_kind(self) -> Literal["image"]:
        return "image"

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The shape of one network input: (channels, range cells, cross-range cells)."""
        return 1, self.rows, self.columns

    @property
    def fusion_window(self) -> int:
        """The number of a track's latest frames whose scores are averaged."""
        return self.history

    @property
    def sequence_layout(self) -> None:
        """None, because a network input does not depend on the track's earlier chips."""
        return None

    def resize_input(self, *, sequence_length: int | None, pixels: int | None) -> Self:
        """Return a copy with a square window of `pixels`, if set. `sequence_length` is ignored."""
        return replace(self, rows=pixels, columns=pixels) if pixels else self

    def transform_windows(self, windows: Pixels) -> Floats:
        """Convert `windows`, shape (chips, rows, columns), to images (chips, 1, rows, columns)."""
        amplitudes = clip_amplitudes(np.abs(windows), self.clip)
        images = amplitudes.reshape(len(windows), -1) ** np.float32(self.exponent)
        if self.standardize:
            images -= images.mean(axis=1, keepdims=True)
            scale = np.sqrt(np.vecdot(images, images) / images.shape[1])
        else:
            scale = images.max(axis=1)
        images /= scale[:, np.newaxis] + np.float32(1e-6)
        return images.reshape(len(windows), *self.input_shape)

    def build_single_chip_input(self, preprocessed_chip: Floats) -> Floats:
        """Return the network input for a track of one chip, which is the image itself."""
        return preprocessed_chip

    def split_into_steps(self, preprocessed_chip: Floats) -> list[Floats]:
        """Return the image as the only step, since it cannot be divided."""
        return [preprocessed_chip]


def clip_amplitudes(amplitudes: Floats, fraction: float = _CLIPPED_FRACTION) -> Floats:
    """Clip each window of `amplitudes`, shape (chips, rows, columns), at quantile 1 - `fraction`.

    An 8-bit image saturates at its brightest pixels. Clipping them in every chip makes a model's
    prediction for such an image agree with that for the raw chip.
    """
    pixels = amplitudes.reshape(len(amplitudes), -1)
    rank = min(int((1 - fraction) * pixels.shape[1]), pixels.shape[1] - 1)
    ceiling = np.partition(pixels, rank, axis=1)[:, rank]
    ceiling[ceiling == 0] = np.inf  # clipping would erase a sparse image
    return np.minimum(amplitudes, ceiling[:, np.newaxis, np.newaxis])
