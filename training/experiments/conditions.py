"""Test conditions: sensor, detector and link degradations, anomalies, and chips without a target.

They share no code with the training augmentations, whose effect they are meant to test.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Final

import numpy as np
from numpy.typing import NDArray

from rangeline.shared.chips import Pixels
from rangeline.shared.preprocessing import crop_centre
from rangeline.training.data import Dataset

type Condition = Callable[[Dataset, np.random.Generator], Dataset]

_TARGET_RADIUS_PIXELS: Final = 24
"""Nearly 5 m at MSTAR's spacing, which includes a tank's gun but not the far end of its shadow."""
_REFLECTOR_GAIN_DB: Final = 20
"""Relative to the chip's brightest pixel."""
_REFLECTOR_WIDTH_PIXELS: Final = 1.3
"""The distance from the peak to the first null, as at MSTAR's oversampling."""
_MIN_VEHICLE_CONTRAST: Final = 3
"""The amplitude, relative to the chip's median, above which a pixel belongs to a vehicle."""


def _create_pixel_condition(transform: Callable[..., Pixels], **parameters: float) -> Condition:
    """Return a condition that applies `transform(pixels, rng, **parameters)` to every chip."""

    def transform_dataset(data: Dataset, rng: np.random.Generator) -> Dataset:
        examples = []
        for example in data.examples:
            pixels = transform(example.chip.pixels, rng, **parameters)
            examples.append(replace(example, chip=replace(example.chip, pixels=pixels)))
        return replace(data, examples=tuple(examples))

    return transform_dataset


def _add_noise(pixels: Pixels, rng: np.random.Generator, noise_to_clutter_db: float) -> Pixels:
    """Add complex white Gaussian noise, with its power relative to the mean clutter power.

    Clutter power is exponentially distributed, so its mean is the chip's median power / ln 2.
    """
    power = np.median(np.abs(pixels)) ** 2 / np.log(2) * 10 ** (noise_to_clutter_db / 10)
    noise = rng.standard_normal((*pixels.shape, 2), np.float32).view(np.complex64)[..., 0]
    noisy: Pixels = pixels + noise * np.float32(np.sqrt(power / 2))
    return noisy if np.iscomplexobj(pixels) else np.abs(noisy)


def _replace_with_noise(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    return _add_noise(np.ones_like(pixels), rng, noise_to_clutter_db=80)


def _shift_off_centre(pixels: Pixels, rng: np.random.Generator, distance_pixels: float) -> Pixels:
    """Shift `pixels` circularly by `distance_pixels` in a random direction."""
    offset = distance_pixels * np.exp(2j * np.pi * rng.random())
    return np.roll(pixels, (round(offset.real), round(offset.imag)), axis=(0, 1))


def _move_clutter_to_centre(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Swap the chip's quadrants, so that the clutter of its four corners meets at the centre."""
    return np.fft.fftshift(pixels)


def _mask_target(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Replace the central disc of `_TARGET_RADIUS_PIXELS` with clutter from the chip's corners."""
    return np.where(_build_target_mask(pixels), _move_clutter_to_centre(pixels, rng), pixels)


def _build_target_mask(pixels: Pixels) -> NDArray[np.bool]:
    rows, columns = (np.arange(side) - side // 2 for side in pixels.shape)
    is_target: NDArray[np.bool] = np.hypot(rows[:, np.newaxis], columns) <= _TARGET_RADIUS_PIXELS
    return is_target


def _transpose_chip(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Swap range and cross-range in the largest central square, which preserves the shape."""
    transposed, side = pixels.copy(), min(pixels.shape)
    crop_centre(transposed, side, side)[:] = crop_centre(pixels, side, side).T
    return transposed


def _add_reflector(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Add a point scatterer's sinc response at a random position in the target's disc."""
    row, column = rng.choice(np.argwhere(_build_target_mask(pixels)))
    range_response = np.sinc((np.arange(pixels.shape[0]) - row) / _REFLECTOR_WIDTH_PIXELS)
    cross_response = np.sinc((np.arange(pixels.shape[1]) - column) / _REFLECTOR_WIDTH_PIXELS)
    peak = np.abs(pixels).max() * 10 ** (_REFLECTOR_GAIN_DB / 20)
    response = (peak * np.outer(range_response, cross_response)).astype(np.float32)
    summed: Pixels = pixels + response if np.iscomplexobj(pixels) else np.hypot(pixels, response)
    return summed


def _add_second_vehicles(data: Dataset, rng: np.random.Generator) -> Dataset:
    """Add to each chip the vehicle of a random chip, from another class if there is one."""
    donors_by_class = {
        label: [example for example in data.examples if example.label != label] or data.examples
        for label in data.classes
    }
    examples = []
    for example in data.examples:
        donors = donors_by_class[example.label]
        donor = donors[rng.integers(len(donors))]
        pixels = _add_vehicle(example.chip.pixels, donor.chip.pixels, rng)
        examples.append(replace(example, chip=replace(example.chip, pixels=pixels)))
    return replace(data, examples=tuple(examples))


def _add_vehicle(pixels: Pixels, donor: Pixels, rng: np.random.Generator) -> Pixels:
    """Overlay the vehicle of `donor`, `_TARGET_RADIUS_PIXELS` off centre, at equal clutter."""
    rows, columns = np.minimum(pixels.shape, donor.shape)
    donor = crop_centre(donor if np.iscomplexobj(pixels) else np.abs(donor), rows, columns)
    clutter, donor_clutter = np.median(np.abs(pixels)), np.median(np.abs(donor))
    is_vehicle = _build_target_mask(donor) & (np.abs(donor) > _MIN_VEHICLE_CONTRAST * donor_clutter)
    gain = clutter / donor_clutter if clutter and donor_clutter else 1
    overlay = np.zeros_like(pixels)
    crop_centre(overlay, rows, columns)[:] = gain * is_vehicle * donor
    overlay = _shift_off_centre(overlay, rng, _TARGET_RADIUS_PIXELS)
    return np.where(np.abs(overlay) > np.abs(pixels), overlay, pixels)


def _drop_frames(data: Dataset, rng: np.random.Generator, fraction: float) -> Dataset:
    """Remove a random `fraction` of the chips, retaining their order and at least one chip."""
    retained_count = max(round((1 - fraction) * len(data.examples)), 1)
    indices = rng.permutation(len(data.examples))[:retained_count]
    return data.select_examples(np.sort(indices).tolist())


# The keys are row names in the JSON output, so they must not change.
DEGRADED_CONDITIONS: Final[Mapping[str, Condition]] = {
    "as recorded": lambda data, rng: data,
    **{
        f"noise at {level_db} dB": _create_pixel_condition(_add_noise, noise_to_clutter_db=level_db)
        for level_db in (0, 5, 10)
    },
    **{
        f"{distance} pixels off centre": _create_pixel_condition(
            _shift_off_centre, distance_pixels=distance
        )
        for distance in (2, 4, 6, 8)
    },
    **{
        f"{percent}% of frames lost": partial(_drop_frames, fraction=percent / 100)
        for percent in (50, 75)
    },
}
ANOMALOUS_CONDITIONS: Final[Mapping[str, Condition]] = {
    "transposed": _create_pixel_condition(_transpose_chip),
    "second vehicle": _add_second_vehicles,
    "bright reflector": _create_pixel_condition(_add_reflector),
}
"""Chips that should get either no label or that of the vehicle at their centre."""
NO_TARGET_CONDITIONS: Final[Mapping[str, Condition]] = {
    "target masked": _create_pixel_condition(_mask_target),
    "clutter alone": _create_pixel_condition(_move_clutter_to_centre),
    "noise alone": _create_pixel_condition(_replace_with_noise),
}
