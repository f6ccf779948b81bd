"""Decodes NumPy `.npy` files. Only numeric dtypes are read, so nothing is unpickled."""

from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import PixelWindow
from rangeline.shared.readers.arrays import to_2d_shape, validate_numeric_dtype
from rangeline.shared.readers.formats.decoded_image import (
    DAMAGED_FILE_HINT,
    DecodedImage,
    get_window_slices,
)


def decode_npy(file: BinaryIO, window: PixelWindow | None) -> DecodedImage:
    """Read `window` of the array, seeking to each row so that the rest is not loaded."""
    major_version, _ = npy.read_magic(file)
    read_header = npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0
    declared_shape, is_column_major, dtype = read_header(file)
    validate_numeric_dtype(dtype)
    shape = to_2d_shape(declared_shape)
    axis_step = -1 if is_column_major else 1
    outer_slice, inner_slice = get_window_slices(shape, window, is_seekable=True)[::axis_step]

    data_offset, stride_bytes = file.tell(), shape[::axis_step][1] * dtype.itemsize
    pixels = np.empty(
        (outer_slice.stop - outer_slice.start, inner_slice.stop - inner_slice.start), dtype
    )
    for outer_index, block in enumerate(pixels if window else [pixels], outer_slice.start):
        file.seek(data_offset + outer_index * stride_bytes + inner_slice.start * dtype.itemsize)
        if len(data := file.read(block.nbytes)) < block.nbytes:
            raise InvalidInputError(f"is truncated: it ends within its pixels. {DAMAGED_FILE_HINT}")
        block[...] = np.frombuffer(data, dtype).reshape(block.shape)
    return DecodedImage(pixels=pixels.T if is_column_major else pixels)
