"""The random transforms that `Augmenter` composes, on pixels (chip, range, cross-range)."""

from typing import Any, Final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rangeline.shared.chips import Floats, Pixels

SCATTERER_SIZE: Final = 5
"""Width of a patch that contains one scatterer's main lobe, in pixels."""
_MAX_SCATTERER_OFFSET: Final = 4
"""Maximum offset of an added scatterer from a bright pixel, in pixels along each axis."""


def move_scatterers(
    pixels: Pixels, bright_positions: NDArray[np.intp], max_count: int, rng: np.random.Generator
) -> Pixels:
    """Attenuate up to `max_count` scatterers in each chip, and copy up to as many elsewhere.

    This simulates articulation and stowage changes. `bright_positions`, shape (chip, pixel, 2),
    lists the candidate rows and columns. `pixels` is not modified.
    """
    moved, patch_shape = pixels.copy(), (SCATTERER_SIZE, SCATTERER_SIZE)
    source_patches = get_sliding_windows(pixels, patch_shape)
    output_patches = get_sliding_windows(moved, patch_shape)

    def sample_patches(
        chip_indices: NDArray[np.intp], max_offset: int = 0
    ) -> tuple[NDArray[np.intp], ...]:
        """Return an index into `source_patches` of a patch near a bright pixel of each chip."""
        candidates = rng.integers(bright_positions.shape[1], size=len(chip_indices))
        centres = bright_positions[chip_indices, candidates]
        offsets = rng.integers(-max_offset, max_offset + 1, centres.shape)
        corners = centres + offsets - SCATTERER_SIZE // 2
        return chip_indices, *corners.clip(0, np.subtract(source_patches.shape[1:3], 1)).T

    attenuated_counts, added_counts = rng.integers(max_count + 1, size=(2, len(pixels)))
    for iteration in range(max_count):
        chip_indices = np.flatnonzero(attenuated_counts > iteration)
        attenuated = sample_patches(chip_indices)
        gains = rng.uniform(0.1, 0.6, (len(chip_indices), 1, 1)).astype(np.float32)
        output_patches[attenuated] *= gains
        chip_indices = np.flatnonzero(added_counts > iteration)
        destinations = sample_patches(chip_indices, _MAX_SCATTERER_OFFSET)
        output_patches[destinations] += source_patches[sample_patches(chip_indices)]
    return moved


def stretch_shadows(
    pixels: Pixels, bright_positions: NDArray[np.intp], max_stretch: float, rng: np.random.Generator
) -> Pixels:
    """Scale the rows beyond each target's far edge by a random factor within 1 ± `max_stretch`.

    Rows are repeated or skipped. The edge is estimated from `bright_positions` (chip, pixel, 2).
    """
    rows = np.arange(pixels.shape[1])
    far_edge = np.sort(bright_positions[..., 0])[:, bright_positions.shape[1] // 20, np.newaxis]
    stretches = rng.uniform(-max_stretch, max_stretch, far_edge.shape)
    stretched_rows = rows + np.minimum(rows - far_edge, 0) * stretches
    # Reflect at the top edge, because a repeated edge row does not resemble clutter.
    source_rows = np.abs(stretched_rows).round().astype(np.intp)
    stretched: Pixels = pixels[np.arange(len(pixels))[:, np.newaxis], source_rows]
    return stretched


def rotate_chips(pixels: Pixels, max_angle_deg: float, rng: np.random.Generator) -> Pixels:
    """Rotate each chip about its centre by a random angle within ± `max_angle_deg`."""
    angles_deg = rng.uniform(-max_angle_deg, max_angle_deg, (len(pixels), 1, 1))
    sine = np.sin(np.radians(angles_deg), dtype=np.float32)
    cosine = np.sqrt(1 - sine**2)
    rows, columns = pixels.shape[1:]
    row_offsets, column_offsets = get_pixel_offsets(pixels)
    return resample_chips(
        pixels,
        (row_offsets * cosine + (rows // 2 + 0.5)) + column_offsets * sine,
        (column_offsets * cosine + (columns // 2 + 0.5)) - row_offsets * sine,
    )


def get_pixel_offsets(pixels: Pixels) -> tuple[Floats, Floats]:
    """Return the offsets from the centre of each row, shape (rows, 1), and of each column."""
    rows, columns = (np.arange(size, dtype=np.float32) - size // 2 for size in pixels.shape[1:])
    return rows[:, np.newaxis], columns


def resample_chips(
    pixels: Pixels, source_rows: Floats, source_columns: Floats, fill: Pixels | None = None
) -> Pixels:
    """Return the pixel that contains each source position, which must broadcast to `pixels`.

    A position outside its chip takes the value of `fill`, or else of the nearest edge pixel.
    Sampling is nearest-neighbour, because interpolation would smooth the speckle.
    """
    chip_count, rows, columns = pixels.shape
    row_indices, column_indices = source_rows.astype(np.int32), source_columns.astype(np.int32)
    clipped_rows, clipped_columns = (
        row_indices.clip(0, rows - 1),
        column_indices.clip(0, columns - 1),
    )
    chip_offsets = np.arange(chip_count, dtype=np.int32)[:, None, None] * (rows * columns)
    resampled: Pixels = pixels.take(clipped_rows * columns + chip_offsets + clipped_columns)
    if fill is not None:
        is_outside = (clipped_rows != row_indices) | (clipped_columns != column_indices)
        np.copyto(resampled, fill, where=is_outside)
    return resampled


def adjust_contrast(values: NDArray[Any], exponent_offsets: Floats) -> NDArray[Any]:
    """Raise each chip's amplitudes to the power 1 + `exponent_offsets`, shape (chip, 1, 1)."""
    adjusted: NDArray[Any] = values * (np.abs(values) + np.float32(1e-4)) ** exponent_offsets
    return adjusted


def add_noise(
    pixels: Pixels, texture: Pixels, max_amplitudes: Floats, rng: np.random.Generator
) -> Pixels:
    """Add a random crop of `texture` to each chip, with a random gain up to `max_amplitudes`.

    `max_amplitudes` has shape (chip, 1, 1). For real `pixels`, the sum's magnitude is returned.
    """
    summed = sample_crops(texture, pixels.shape, rng)
    summed *= max_amplitudes * rng.random(max_amplitudes.shape, np.float32)
    summed += pixels
    return summed if np.iscomplexobj(pixels) else np.abs(summed)


def sample_crops(source: Pixels, shape: tuple[int, ...], rng: np.random.Generator) -> Pixels:
    """Return random crops of `shape` (chip, rows, columns).

    A 3-D `source` gives one crop from each chip; a 2-D `source` is a texture that gives all.
    """
    crops = get_sliding_windows(source, shape[1:])
    corners = tuple(
        rng.integers(position_count, size=shape[0]) for position_count in crops.shape[-4:-2]
    )
    selected: Pixels = crops[corners if source.ndim == 2 else (np.arange(shape[0]), *corners)]
    return selected


def compute_local_mean(
    values: Floats, shape: tuple[int, int] = (SCATTERER_SIZE, SCATTERER_SIZE)
) -> Floats:
    """Return the mean of `values` (chip, range, cross-range) over a patch of `shape` per pixel."""
    padded = np.pad(values, [(0, 0), *((size // 2,) * 2 for size in shape)], "edge")
    local_mean: Floats = get_sliding_windows(padded, values.shape[1:]).mean(axis=(1, 2))
    return local_mean


def get_sliding_windows(pixels: Pixels, shape: tuple[int, ...]) -> NDArray[Any]:
    """Return a writable view of every `shape` crop of the last two axes, by top-left corner."""
    return sliding_window_view(pixels, shape, (-2, -1), writeable=True)


def apply_defocus(pixels: Pixels, max_phase_error_rad: float, rng: np.random.Generator) -> Pixels:
    """Apply a random quadratic phase error and a shift of up to half a pixel along range."""
    frequency = 2 * np.fft.fftfreq(pixels.shape[1])[:, np.newaxis]
    shift, error = rng.uniform(-1, 1, size=(2, len(pixels), 1, 1))
    phase = np.pi / 2 * shift * frequency + max_phase_error_rad * error * frequency**2
    phase_factors = np.exp(1j * phase).astype(np.complex64)
    return np.fft.ifft(np.fft.fft(pixels, axis=1) * phase_factors, axis=1)
