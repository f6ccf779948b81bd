"""Decodes greyscale JPEG and PNG images, including those stored as RGB or with a palette."""

import logging
import struct
from contextlib import suppress
from typing import BinaryIO, Final

import numpy as np

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import PixelWindow
from rangeline.shared.readers.formats.decoded_image import DecodedImage, get_window_slices
from rangeline.shared.readers.formats.image_metadata import (
    ORIENTATION_TAG,
    apply_orientation,
    convert_to_grey,
)

_PNG_BIT_DEPTH_OFFSET: Final = 24
_JPEG_COLOUR_TOLERANCE: Final = 4
"""The largest difference, in grey levels, that compression causes between equal channels."""

logging.getLogger("imagecodecs").setLevel(logging.CRITICAL)  # errors are raised as well


def decode_jpeg_or_png(file: BinaryIO, window: PixelWindow | None) -> DecodedImage:
    """Decode `window` of the image, applying its transparency and EXIF orientation."""
    from PIL.JpegImagePlugin import JpegImageFile
    from PIL.PngImagePlugin import PngImageFile

    header = file.read(_PNG_BIT_DEPTH_OFFSET + 1)
    file.seek(0)
    is_png = header.startswith(b"\x89PNG")
    image = PngImageFile(file) if is_png else JpegImageFile(file)
    region = get_window_slices((image.height, image.width), window)
    if getattr(image, "is_animated", False):
        raise InvalidInputError("is an animated PNG. Save one chip in each file.")
    is_16_bit_multichannel = (
        is_png and header[_PNG_BIT_DEPTH_OFFSET] == 16 and len(image.getbands()) > 1
    )
    if is_16_bit_multichannel or "transparency" in image.info:
        # Pillow truncates these to 8 bits; libpng also expands tRNS to alpha at every bit depth.
        from imagecodecs import png_decode

        file.seek(0)
        channels = png_decode(file.read())
    else:
        channels = np.asarray(image.convert("RGBA") if image.mode in ("P", "CMYK") else image)
    grey = convert_to_grey(
        channels[region], colour_tolerance=0 if is_png else _JPEG_COLOUR_TOLERANCE
    )
    orientation = 1
    with suppress(SyntaxError, struct.error):  # as in image viewers, unparsable EXIF is ignored
        orientation = image.getexif().get(ORIENTATION_TAG, 1)
    return apply_orientation(grey, orientation)
