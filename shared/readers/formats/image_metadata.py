"""Channel, transparency and orientation handling that JPEG, PNG and TIFF share."""

from collections.abc import Callable
from typing import Any, Final

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.readers.formats.decoded_image import DecodedImage, Mask

ORIENTATION_TAG: Final = 274
_ORIENTATION_TRANSFORMS: Final[dict[int, Callable[[NDArray[Any]], NDArray[Any]]]] = {
    0: np.asarray,  # not in the standard, but common for "unknown"
    1: np.asarray,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: np.transpose,
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: np.rot90(pixels, 2).T,
    8: np.rot90,
}


def apply_orientation(image: DecodedImage, orientation: int) -> DecodedImage:
    """Return `image` as displayed, given the value of its TIFF or EXIF Orientation tag."""
    if (transform := _ORIENTATION_TRANSFORMS.get(orientation)) is None:
        raise InvalidInputError(
            f"has Orientation {orientation!r:.20}; expected 1 to 8. Correct or remove the tag."
        )
    nodata_mask = None if image.nodata_mask is None else transform(image.nodata_mask)
    return replace(image, pixels=transform(image.pixels), nodata_mask=nodata_mask)


def convert_to_grey(
    channels: NDArray[Any], nodata_mask: Mask | None = None, colour_tolerance: int = 0
) -> DecodedImage:
    """Convert grey or RGB `channels`, with optional alpha, to shape (row, column).

    Fully transparent pixels are added to `nodata_mask`, and masked pixels are set to zero.
    """
    channels = np.atleast_3d(channels)
    if channels.shape[2] in (2, 4):
        is_transparent = channels[..., -1] == 0
        nodata_mask = is_transparent if nodata_mask is None else nodata_mask | is_transparent
    if nodata_mask is not None and nodata_mask.any():
        channels = channels.copy()
        channels[nodata_mask] = 0
    else:
        nodata_mask = None
    if channels.shape[2] >= 3 and np.ptp(channels[..., :3], axis=2).max() > colour_tolerance:
        raise InvalidInputError(
            "is in colour, and a colour map cannot be inverted to recover amplitude. "
            "Save the chip in greyscale."
        )
    return DecodedImage(pixels=channels[..., 0], nodata_mask=nodata_mask)
