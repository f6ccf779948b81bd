"""The result type of all decoders, and the size limits that they check before decoding."""

import math
from typing import Any, Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from rangeline.shared.chips import GroundTruth, validate_chip_shape
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import PixelWindow, Radar, Scaling, Spacing

type Mask = NDArray[np.bool_]

MAX_FILE_BYTES: Final = 24 << 20
MAX_DECODED_PIXELS: Final = 2048 * 2048
"""The largest scene that is decoded in full to crop a window from it."""
DAMAGED_FILE_HINT: Final = "Copy the file again from its source, or exclude it."


class DecodedImage(Struct, frozen=True, kw_only=True, eq=False):
    """A file's pixels in their stored scaling and orientation, with its embedded metadata."""

    pixels: NDArray[Any]
    radar: Radar | None = None
    """Set only by self-describing formats, whose pixels are linear amplitude."""
    spacing_m: Spacing | None = None
    truth: GroundTruth = GroundTruth()
    nodata_mask: Mask | None = None
    """True where the file marks a pixel as missing; such a pixel has zero amplitude."""
    scaling: Scaling | None = None
    """Set if a tag declares the unit of `pixels`."""


def get_window_slices(
    shape: tuple[int, ...], window: PixelWindow | None, *, is_seekable: bool = False
) -> tuple[slice, slice]:
    """Return the (row, column) slices of `window` in an image of `shape`, or of the whole image.

    Raise if the size limits are exceeded. A format that `is_seekable` decodes only the window, so
    its scenes may have any size.
    """
    if window is None or len(shape) != 2:
        validate_chip_shape(shape, profiles=True)  # the looser limit: the content is unknown
        return slice(0, shape[0]), slice(0, shape[1])
    row, column, row_count, column_count = window
    if row + row_count > shape[0] or column + column_count > shape[1]:
        raise InvalidInputError(
            f"the window {window} reaches outside the {shape[0]:,} rows and {shape[1]:,} columns "
            "of the image. Set `reading.window` to first row, first column, rows, columns."
        )
    validate_chip_shape((row_count, column_count), profiles=True)
    if not is_seekable and math.prod(shape) > MAX_DECODED_PIXELS:
        raise InvalidInputError(
            f"shape {shape} is more than the {MAX_DECODED_PIXELS:,} pixels that are decoded to "
            "crop a window. Save the scene as SICD or .npy, which may have any size."
        )
    return slice(row, row + row_count), slice(column, column + column_count)


def parse_spacing(range_m: float | None, cross_range_m: float | None) -> Spacing | None:
    """Return (range_m, cross_range_m), or None unless both are positive and finite."""
    if range_m and cross_range_m and 0 < range_m < math.inf and 0 < cross_range_m < math.inf:
        return range_m, cross_range_m
    return None
