"""Converts arrays of any supported scaling and orientation to chips."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from rangeline.shared.chips import Chip, ChipKind, Floats, Pixels
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import DEFAULT_READING, Radar, Reading, Scaling
from rangeline.shared.readers.formats.decoded_image import Mask, get_window_slices
from rangeline.shared.readers.label_columns import reject_label_columns
from rangeline.shared.readers.option_resolution import resolve_options
from rangeline.shared.readers.path_metadata import parse_path_metadata

_GREY_RANGE_DB: Final = 64.0
"""The dynamic range from black to white in a decibel image, as in the SAMPLE dataset."""
_MIN_SPAN_DB: Final = 3.0
_EMPTY_PATH_METADATA: Final = parse_path_metadata("")
_ORIENTATION_TRANSFORMS: Final[dict[Radar, Callable[[NDArray[Any]], NDArray[Any]]]] = {
    "bottom": lambda pixels: pixels,
    "left": lambda pixels: np.rot90(pixels, 1),
    "top": lambda pixels: np.rot90(pixels, 2),
    "right": lambda pixels: np.rot90(pixels, 3),
    "transposed": np.transpose,
}


def convert_array_to_chip(
    array: NDArray[Any],
    explicit_options: Reading = DEFAULT_READING,
    model_defaults: Reading = DEFAULT_READING,
) -> Chip:
    """Convert a real or complex `array` to a chip.

    `explicit_options` take precedence over `model_defaults`, the read options of the model's
    training data.
    """
    shape_2d, region, reading = _plan_array_read(
        array.dtype, array.shape, explicit_options, model_defaults
    )
    return build_chip(array.reshape(shape_2d)[region], reading)


@lru_cache(maxsize=256)
def _plan_array_read(
    dtype: np.dtype[Any], shape: tuple[int, ...], explicit_options: Reading, model_defaults: Reading
) -> tuple[tuple[int, ...], tuple[slice, slice], Reading]:
    """Return (2-D shape, window slices, resolved options) for an array of `dtype` and `shape`.

    The result is cached, since a sensor's arrays all have the same type and shape.
    """
    validate_numeric_dtype(dtype)
    shape_2d = to_2d_shape(shape)
    region = get_window_slices(shape_2d, explicit_options.window, is_seekable=True)
    placeholder = np.broadcast_to(np.zeros((), dtype), shape_2d)[region]
    return (
        shape_2d,
        region,
        resolve_options(
            placeholder, "array", _EMPTY_PATH_METADATA, explicit_options, model_defaults
        ),
    )


def validate_numeric_dtype(dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "cfiu":
        raise InvalidInputError(f"pixels must be real or complex numbers, not {dtype}.")


def to_2d_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `shape` without singleton batch or channel axes. A 1-D shape becomes (1, range)."""
    if len(shape) > 2 and len(long_axes := tuple(length for length in shape if length != 1)) <= 2:
        shape = long_axes
    return (1, *shape) if len(shape) == 1 else shape


def build_chip(samples: NDArray[Any], reading: Reading, nodata_mask: Mask | None = None) -> Chip:
    """Convert 2-D `samples`, described by `reading`, to linear amplitude, radar at the bottom.

    Pixels where `nodata_mask` is True become zero.
    """
    is_profiles, is_complex = reading.content == "profiles", samples.dtype.kind == "c"
    orient = _ORIENTATION_TRANSFORMS[reading.radar or "bottom"]
    if is_profiles:  # a column vector is one profile, already shaped (range, profile)
        orient = _ORIENTATION_TRANSFORMS["bottom" if samples.shape[1] == 1 else "transposed"]
    oriented = orient(samples)
    kind: ChipKind = "profiles" if is_profiles else "complex" if is_complex else "magnitude"
    with np.errstate(all="ignore"):  # Chip rejects non-finite pixels
        if is_profiles:
            reject_label_columns(oriented.T)
        if nodata_mask is None:
            pixels = _convert_samples(oriented, kind, reading.scaling)
        else:
            is_valid = ~orient(nodata_mask)
            if not is_valid.any():
                raise InvalidInputError(
                    "every pixel is nodata, masked or transparent. Check the chip's source."
                )
            valid_pixels = _convert_samples(oriented[is_valid], kind, reading.scaling)
            pixels = np.zeros(oriented.shape, valid_pixels.dtype)
            pixels[is_valid] = valid_pixels
    return Chip(pixels=pixels, kind=kind, spacing_m=reading.spacing_m)


def _convert_samples(samples: NDArray[Any], kind: ChipKind, scaling: Scaling | None) -> Pixels:
    """Return complex64 pixels for a complex chip, and float32 linear amplitude otherwise."""
    if kind == "complex":
        return np.ascontiguousarray(samples, np.complex64)
    return _convert_to_amplitude(np.abs(samples) if samples.dtype.kind == "c" else samples, scaling)


def _convert_to_amplitude(samples: NDArray[Any], scaling: Scaling | None) -> Floats:
    """Convert real `samples` from `scaling` to linear amplitude.

    In decibels, uint8 and uint16 are grey levels whose full range spans `_GREY_RANGE_DB`.
    """
    values: Floats = np.ascontiguousarray(samples, np.float32)
    if scaling == "decibel":
        if samples.dtype.kind == "u" and samples.itemsize <= 2:
            values *= np.float32(_GREY_RANGE_DB / 2 ** (8 * samples.itemsize))
        if (span_db := np.ptp(values)) < _MIN_SPAN_DB:
            raise InvalidInputError(
                f"read as decibels, the pixels span only {span_db:.2g} dB. Provide floats in dB "
                f"or grey levels with {_GREY_RANGE_DB:g} dB from black to white, or change "
                "`reading.scaling`."
            )
        return np.asarray(10 ** (values / 20), np.float32)
    if -np.inf < values.min() < 0:
        raise InvalidInputError(
            f"some pixels are negative, which is invalid for {scaling}. If they are in decibels, "
            "set `reading.scaling=decibel`; otherwise provide the values before normalisation."
        )
    if scaling == "qpm":
        return np.square(values)
    return np.sqrt(values) if scaling == "power" else values
