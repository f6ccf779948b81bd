"""The chip type, its ground truth, and the limits on its shape."""

import math
from dataclasses import dataclass
from typing import Any, Final, Literal

import numpy as np
from numpy.typing import NDArray

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import DEFAULT_READING, Reading

type Floats = NDArray[np.float32]
type Pixels = NDArray[Any]
"""complex64 or float32."""
type ChipKind = Literal["complex", "magnitude", "profiles"]

MIN_SIDE: Final = 16
"""A smaller chip can be read, but no model accepts it."""
MAX_SIDE: Final = 1024
"""In pixels. A larger image is a scene; MSTAR's largest chips have a side of 193."""
MAX_PIXELS: Final = MAX_SIDE**2


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Chip:
    """A focused SAR image cropped around one target. It is a model's only input."""

    pixels: Pixels
    """Shape (range, cross-range), linear amplitude; the last row is nearest the radar.

    Precomputed profiles have shape (range, profile), in the same range direction.
    """
    kind: ChipKind
    spacing_m: tuple[float, float] | None = None
    """Pixel spacing in (range, cross-range), if known."""

    def __post_init__(self) -> None:
        validate_chip_shape(self.pixels.shape, profiles=self.kind == "profiles")
        if 0 < np.vdot(self.pixels, self.pixels).real < math.inf:
            return  # fast path: finite, non-zero energy implies that both checks below pass
        if not np.isfinite(self.pixels).all():
            invalid_count = np.count_nonzero(~np.isfinite(self.pixels))
            raise InvalidInputError(
                f"the chip has NaN or infinite pixels ({invalid_count:,} of {self.pixels.size:,}). "
                "Set missing pixels to zero, or exclude the chip."
            )
        if not self.pixels.any():
            raise InvalidInputError(
                "every pixel is zero, so there is no echo to recognise. Check the chip's source."
            )


@dataclass(frozen=True, kw_only=True, slots=True)
class GroundTruth:
    """Target metadata from a chip's file. It labels and orders data, and is not a model input."""

    label: str | None = None
    serial: str | None = None
    azimuth_deg: float | None = None
    depression_deg: float | None = None
    synthetic: bool = False
    """True for simulated data, False for measured data."""


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class ChipFile:
    """The decoded content of one chip file."""

    format: str
    chip: Chip
    truth: GroundTruth
    reading: Reading = DEFAULT_READING
    """The resolved read options, or `DEFAULT_READING` if the format is self-describing."""


def validate_chip_shape(shape: tuple[int, ...], *, profiles: bool = False) -> None:
    """Reject a `shape` that is not 2-D, is empty, or exceeds the size limits.

    With `profiles`, only the pixel count is limited, and an axis may exceed `MAX_SIDE`.
    """
    if len(shape) != 2:
        raise InvalidInputError(
            f"a chip has two axes (range, cross-range), but this one has shape {shape}. "
            "Pass one chip at a time, with I and Q combined into complex numbers."
        )
    if min(shape) < 1:
        raise InvalidInputError(f"shape {shape} holds no pixels. Check the chip's source.")
    if math.prod(shape) > MAX_PIXELS or (max(shape) > MAX_SIDE and not profiles):
        raise InvalidInputError(
            f"shape {shape} is a scene, not a chip (at most {MAX_SIDE}×{MAX_SIDE} pixels). "
            "Select the target with `reading.window`: first row, first column, rows, columns."
        )
