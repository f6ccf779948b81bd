"""Simulates complex SAR chips of fictional vehicles: point scatterers on speckled clutter.

The chips have MSTAR's size, spacing and spectrum, and replace real chips in the demo and the tests.
Accuracy on them does not predict accuracy on real vehicles.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from rangeline.shared.chips import Chip, GroundTruth, Pixels
from rangeline.shared.files import write_atomically
from rangeline.shared.readers import encode_phoenix

CHIP_SIZE: Final = 128
SPACING_M: Final = 0.2
_OCCUPIED_BIN_COUNT: Final = 100
"""Spectral bins that contain signal, along each axis. The other bins are zero padding."""
_WAVELENGTH_M: Final = 0.031
_CLUTTER_AMPLITUDE: Final = 0.2
"""Amplitude of a clutter pixel, relative to a typical scatterer that faces the radar."""
_POSITION_ERROR_M: Final = 0.25
"""Standard deviation of the target's offset from the chip centre, along each axis."""
_BODY_SCATTERER_COUNT: Final = 90
_DOMINANT_SCATTERER_COUNT: Final = 5

_Array = NDArray[Any]


@dataclass(frozen=True, kw_only=True, slots=True)
class Vehicle:
    """A box of diffuse and dominant point scatterers, whose layout is seeded by `name`."""

    name: str
    length_m: float
    width_m: float
    height_m: float


VEHICLES: Final = (
    Vehicle(name="carrier", length_m=6.6, width_m=2.8, height_m=2.0),
    Vehicle(name="scout", length_m=4.6, width_m=2.1, height_m=1.7),
    Vehicle(name="tank", length_m=7.2, width_m=3.8, height_m=2.3),
    Vehicle(name="truck", length_m=9.0, width_m=2.5, height_m=3.0),
)


def write_simulated_set(
    directory: Path, *, chips_per_vehicle: int, depression_deg: float, seed: int
) -> None:
    """Write Phoenix files `directory/<class>/<file>` that cover 360° of azimuth in name order.

    The vehicles are the same for every `seed`; aspects, clutter and speckle differ.
    """
    rng = np.random.default_rng(seed)
    for vehicle in VEHICLES:
        for chip_index in range(chips_per_vehicle):
            azimuth_deg = round(360 * (chip_index + rng.random()) / chips_per_vehicle, 3)
            truth = GroundTruth(
                label=vehicle.name,
                serial="1",
                azimuth_deg=azimuth_deg,
                depression_deg=depression_deg,
                synthetic=True,
            )
            chip = simulate_chip(vehicle, azimuth_deg, depression_deg, rng)
            path = directory / vehicle.name / f"{vehicle.name}_{chip_index:05d}.sim"
            write_atomically(path, encode_phoenix(chip, truth))


def simulate_chip(
    vehicle: Vehicle | None, azimuth_deg: float, depression_deg: float, rng: np.random.Generator
) -> Chip:
    """Return a complex chip of `vehicle`, or of clutter alone if `vehicle` is None."""
    real, imaginary = rng.standard_normal((2, CHIP_SIZE, CHIP_SIZE))
    clutter = (real + 1j * imaginary) * (_CLUTTER_AMPLITUDE * rng.uniform(0.7, 1.3) / np.sqrt(2))
    echo: _Array | float = 0.0
    if vehicle:
        azimuth_rad, depression_rad = np.radians([azimuth_deg, depression_deg])
        clutter *= np.where(_compute_shadow_mask(vehicle, azimuth_rad, depression_rad), 0.25, 1.0)
        echo = _compute_echo_spectrum(vehicle, azimuth_rad, depression_rad, rng)
    spectrum = (np.fft.fft2(clutter) + echo) * _compute_aperture_weights()
    pixels: Pixels = np.fft.ifft2(spectrum).astype(np.complex64)
    return Chip(pixels=pixels, kind="complex", spacing_m=(SPACING_M, SPACING_M))


def _compute_echo_spectrum(
    vehicle: Vehicle, azimuth_rad: float, depression_rad: float, rng: np.random.Generator
) -> _Array:
    """Return the 2-D spectrum of the vehicle's scatterers, shape (CHIP_SIZE, CHIP_SIZE)."""
    positions_m, strength, lobe_azimuth_rad, sharpness = _generate_scatterers(vehicle)
    longitudinal_m, lateral_m, height_m = positions_m
    ground_range_m = longitudinal_m * np.cos(azimuth_rad) - lateral_m * np.sin(azimuth_rad)
    cross_range_m = longitudinal_m * np.sin(azimuth_rad) + lateral_m * np.cos(azimuth_rad)
    # The height term causes layover.
    range_m = ground_range_m * np.cos(depression_rad) - height_m * np.sin(depression_rad)
    lobe = np.exp(sharpness * (np.cos(azimuth_rad - lobe_azimuth_rad) - 1))
    amplitude = strength * (0.3 + lobe) * rng.lognormal(0, 0.3, len(strength))
    echoes = amplitude * np.exp(-4j * np.pi * range_m / _WAVELENGTH_M)

    range_error_m, cross_range_error_m = rng.normal(0, _POSITION_ERROR_M, 2)
    rows = CHIP_SIZE / 2 - (range_m + range_error_m) / SPACING_M
    columns = CHIP_SIZE / 2 + (cross_range_m + cross_range_error_m) / SPACING_M
    phase_per_pixel = -2j * np.pi * np.fft.fftfreq(CHIP_SIZE)
    range_spectra = np.exp(np.outer(phase_per_pixel, rows)) * echoes
    spectrum: _Array = range_spectra @ np.exp(np.outer(columns, phase_per_pixel))
    return spectrum


@cache
def _generate_scatterers(vehicle: Vehicle) -> tuple[_Array, _Array, _Array, _Array]:
    """Return the scatterers' positions, strengths, lobe azimuths in radians, and lobe sharpness.

    The positions have shape (3, scatterer): longitudinal, lateral and height, in metres.
    """
    rng = np.random.default_rng(list(vehicle.name.encode()))
    scatterer_count = _BODY_SCATTERER_COUNT + _DOMINANT_SCATTERER_COUNT
    size_m = np.array([[vehicle.length_m], [vehicle.width_m], [vehicle.height_m]])
    positions_m = (rng.random((3, scatterer_count)) - [[0.5], [0.5], [0.0]]) * size_m
    strength = np.concatenate(
        [rng.rayleigh(1.3, _BODY_SCATTERER_COUNT), rng.uniform(5, 9, _DOMINANT_SCATTERER_COUNT)]
    )
    sharpness = np.concatenate(
        [rng.uniform(1, 8, _BODY_SCATTERER_COUNT), rng.uniform(0.3, 2, _DOMINANT_SCATTERER_COUNT)]
    )
    return positions_m, strength, rng.uniform(0, 2 * np.pi, scatterer_count), sharpness


def _compute_shadow_mask(vehicle: Vehicle, azimuth_rad: float, depression_rad: float) -> _Array:
    """Return a boolean mask of the pixels that are under the vehicle or in its radar shadow."""
    offsets_m = (np.arange(CHIP_SIZE) - CHIP_SIZE / 2) * SPACING_M
    ground_range_m, cross_range_m = -offsets_m[:, np.newaxis] / np.cos(depression_rad), offsets_m
    longitudinal_m = ground_range_m * np.cos(azimuth_rad) + cross_range_m * np.sin(azimuth_rad)
    lateral_m = cross_range_m * np.cos(azimuth_rad) - ground_range_m * np.sin(azimuth_rad)
    footprint = np.abs(longitudinal_m) < vehicle.length_m / 2
    footprint &= np.abs(lateral_m) < vehicle.width_m / 2
    shadow_length = round(
        vehicle.height_m / np.tan(depression_rad) * np.cos(depression_rad) / SPACING_M
    )
    cumulative_footprint = np.cumsum(footprint[::-1], axis=0)[::-1]
    end_rows = np.minimum(np.arange(CHIP_SIZE) + shadow_length + 1, CHIP_SIZE - 1)
    shadow: _Array = cumulative_footprint > cumulative_footprint[end_rows]
    return shadow


@cache
def _compute_aperture_weights() -> _Array:
    """Return the 2-D spectral window: a zero-padded taper like MSTAR's 35 dB Taylor window."""
    taper = np.fft.ifftshift(
        np.pad(np.kaiser(_OCCUPIED_BIN_COUNT, 3.5), (CHIP_SIZE - _OCCUPIED_BIN_COUNT) // 2)
    )
    return np.outer(taper, taper)
