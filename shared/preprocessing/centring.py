"""Cropping around the centre of a chip, or around a target that is only roughly centred."""

from functools import lru_cache
from typing import Final

import numpy as np

from rangeline.shared.chips import Floats, Pixels

_DETECTION_THRESHOLD: Final = 3.0
"""A multiple of the mean amplitude. About 0.1% of the pixels of speckled clutter exceed it."""
TARGET_ROW_OFFSET: Final = 4
"""The target's offset below the window's centre, in rows, since its shadow lies above it."""


def crop_centre(pixels: Pixels, rows: int, columns: int) -> Pixels:
    """Crop or zero-pad the last two axes of `pixels` to (rows, columns), around their centre."""
    top, left = pixels.shape[-2] // 2 - rows // 2, pixels.shape[-1] // 2 - columns // 2
    crop = pixels[..., max(top, 0) : top + rows, max(left, 0) : left + columns]
    if crop.shape[-2:] == (rows, columns):
        return crop
    padded = np.zeros((*pixels.shape[:-2], rows, columns), pixels.dtype)
    top, left = max(-top, 0), max(-left, 0)
    padded[..., top : top + crop.shape[-2], left : left + crop.shape[-1]] = crop
    return padded


def centre_target(pixels: Pixels, amplitudes: Floats, max_shift: int) -> Pixels:
    """Crop each chip around the centroid of its `amplitudes` above the detection threshold.

    Both arrays have shape (chips, rows, columns), and the result is `max_shift` pixels smaller on
    every side. Shifts are integers, which preserves speckle and phase.
    """
    threshold_weights, centroid_basis = _build_centroid_weights(*amplitudes.shape[1:])
    flattened = amplitudes.reshape(len(amplitudes), 1, -1)
    mask = (flattened > np.vecdot(flattened, threshold_weights)[..., np.newaxis]).astype(np.float32)
    rows, columns = pixels.shape[1] - 2 * max_shift, pixels.shape[2] - 2 * max_shift
    windows = np.empty((len(pixels), rows, columns), pixels.dtype)
    for index, (*moments, pixel_count) in enumerate(np.vecdot(mask, centroid_basis).tolist()):
        top, left = [
            max_shift + min(max(round(moment / max(pixel_count, 1)), -max_shift), max_shift)
            for moment in moments
        ]
        windows[index] = pixels[index, top : top + rows, left : left + columns]
    return windows


def pad_by_reflection(pixels: Pixels, min_shape: tuple[float, float], max_padding: int) -> Pixels:
    """Pad `pixels` towards `min_shape`, by at most `max_padding` pixels per side.

    A window that centring shifts past the chip's edge then contains clutter rather than zeros.
    """
    if pixels.shape[0] >= min_shape[0] and pixels.shape[1] >= min_shape[1]:
        return pixels
    padding = np.ceil(np.subtract(min_shape, pixels.shape) / 2).clip(0, max_padding).astype(int)
    return np.pad(pixels, padding[:, np.newaxis], "symmetric")


@lru_cache(maxsize=8)
def _build_centroid_weights(rows: int, columns: int) -> tuple[Floats, Floats]:
    """Return the threshold weights, shape (pixels,), and the centroid basis, shape (3, pixels).

    The basis is (row offset, column offset, 1), relative to the target's nominal position.
    """
    row_indices, column_indices = np.mgrid[:rows, :columns].reshape(2, -1)
    basis = [
        row_indices - rows // 2 - TARGET_ROW_OFFSET,
        column_indices - columns // 2,
        np.ones_like(row_indices),
    ]
    weights = np.full(rows * columns, _DETECTION_THRESHOLD / (rows * columns), np.float32)
    return weights, np.array(basis, np.float32)
