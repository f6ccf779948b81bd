"""Random augmentations that simulate another observation of the same vehicle type.

Batches of pixels have shape (chip, range, cross-range).
"""

from collections.abc import Sequence
from functools import cache
from typing import Final

import numpy as np
from numpy.typing import NDArray

from rangeline.shared.chips import Floats, Pixels
from rangeline.shared.errors import prefix_errors
from rangeline.shared.preprocessing import Preprocessor
from rangeline.training.data import Example
from rangeline.training.data.chip_transforms import (
    add_noise,
    adjust_contrast,
    apply_defocus,
    compute_local_mean,
    move_scatterers,
    rotate_chips,
    sample_crops,
    stretch_shadows,
)
from rangeline.training.data.depression import CLUTTER_GAIN_DB, DepressionSimulator
from rangeline.training.data.outliers import distort_into_outliers
from rangeline.training.recipes import Augmentation

_CHUNK_PIXELS: Final = 1 << 16
"""Pixels augmented at once: enough to amortise NumPy's overhead while fitting the CPU cache."""
_TEXTURE_SIZE: Final = 256
_CENTRING_ERROR_PIXELS: Final = 1
"""Variation of the target's estimated centroid between observations."""
_NOISE_PROBABILITY: Final = 1 / 6
"""Noise fills the radar shadow, so noise on every chip would prevent learning shadow features."""
_PROFILE_FADING_SCALE: Final = 0.3
"""A range cell of a precomputed HRRP sums about ten scatterers, whose fading partly cancels."""
_DECK_FADING: Final = 0.4
"""Standard deviation of the log gain of a simulated deck's scatterers."""
_MAX_OCCLUSION_DEPTH: Final = 0.8
"""Maximum fraction of the amplitude that a shadow occlusion removes."""
_BRIGHT_PIXEL_FRACTION: Final = 0.03
"""Fraction of a window's pixels, brightest first, that count as scatterer positions."""
_TARGET_THRESHOLD: Final = 2.0
"""Local mean amplitude above which a pixel is target, as a multiple of the clutter level."""


class Augmenter:
    """Generates randomly augmented inputs from fixed examples, using the model's preprocessor."""

    def __init__(
        self, examples: Sequence[Example], preprocessor: Preprocessor, augmentation: Augmentation
    ) -> None:
        self._preprocessor, self._config = preprocessor, augmentation
        # The preprocessor centres the target, so only the residual shift is simulated.
        shift = max(
            augmentation.shift - preprocessor.effective_centring_shift,
            min(augmentation.shift, _CENTRING_ERROR_PIXELS),
        )
        windows = []
        for example in examples:
            with prefix_errors(example.path):
                windows.append(preprocessor.extract_window(example.chip, shift))
        self._windows = np.array(windows)
        self._output_shape = preprocessor.extract_window(examples[0].chip).shape
        rows, columns = self._output_shape
        bright_pixel_count = max(int(_BRIGHT_PIXEL_FRACTION * rows * columns), 1)
        self._bright_positions = np.array(
            [_find_brightest_pixels(window, bright_pixel_count) for window in windows]
        )
        self._clutter_levels = np.array(
            [_estimate_clutter_level(window, preprocessor) for window in windows], np.float32
        )
        self._is_image = preprocessor.trained_on != "profiles"
        if (augmentation.ground_db or augmentation.depression) and self._is_image:
            clutter_levels = self._clutter_levels[:, None, None]
            target_masks = _compute_target_masks(self._windows, clutter_levels)
            self._clutter_images = self._windows * (1 - target_masks)
            if augmentation.depression:
                self._depression = DepressionSimulator(self._windows, target_masks, clutter_levels)

        textures = _generate_textures(max(rows, columns))
        self._white_noise, self._speckle, scatterer_field, occlusion_field = textures
        self._occlusion_texture = (0.5 + 1.5 * occlusion_field.real).clip(0, 1)
        clutter = self._speckle if np.iscomplexobj(self._windows) else np.abs(self._speckle)
        self._clutter_texture = clutter / np.median(np.abs(clutter))
        self._deck_texture = self._clutter_texture * np.exp(_DECK_FADING * scatterer_field.imag)
        fading = augmentation.fading * (1 if self._is_image else _PROFILE_FADING_SCALE)
        self._gains = np.exp(np.float32(fading) * scatterer_field.real)
        if augmentation.interference and np.iscomplexobj(self._windows):
            phase_factors = np.exp(1j * augmentation.interference * scatterer_field.imag)
            self._gains = self._gains * phase_factors

    def sample_outlier_mask(self, rng: np.random.Generator) -> NDArray[np.bool_]:
        """Return which examples become outliers in one epoch. Precomputed HRRPs never do."""
        if not (self._config.outliers and self._is_image):
            return np.zeros(len(self._windows), bool)
        return rng.random(len(self._windows)) < self._config.outliers

    def sample_inputs(
        self, rng: np.random.Generator, is_outlier: NDArray[np.bool_] | None = None
    ) -> list[Floats]:
        """Return a newly augmented and preprocessed version of each example, in order.

        The examples that `is_outlier` marks are also distorted into outliers.
        """
        if is_outlier is None:
            is_outlier = np.zeros(len(self._windows), bool)
        chunk_size = max(_CHUNK_PIXELS // self._windows[0].size, 1)
        chunks = (
            slice(start, start + chunk_size) for start in range(0, len(self._windows), chunk_size)
        )
        windows = (self._augment_chunk(chunk, is_outlier[chunk], rng) for chunk in chunks)
        return [chip for batch in windows for chip in self._preprocessor.transform_windows(batch)]

    def _augment_chunk(
        self, chunk: slice, is_outlier: NDArray[np.bool_], rng: np.random.Generator
    ) -> Pixels:
        """Return the windows in `chunk`, augmented and cropped to the preprocessor's shape."""
        config = self._config
        pixels, clutter_levels = self._windows[chunk], self._clutter_levels[chunk, None, None]
        if self._is_image:
            pixels, clutter_levels = self._augment_scene(pixels, clutter_levels, chunk, rng)
        pixels = sample_crops(pixels, (len(pixels), *self._output_shape), rng)
        if is_outlier.any():
            outliers = pixels[is_outlier]
            clutter = self._sample_clutter(outliers.shape, clutter_levels[is_outlier], rng)
            pixels[is_outlier] = distort_into_outliers(outliers, clutter, rng)
        if config.fading or config.interference:
            pixels *= sample_crops(self._gains, pixels.shape, rng)
        if config.shade and self._is_image:
            is_occluded = rng.random(len(pixels)) < config.shade
            depths = _MAX_OCCLUSION_DEPTH * rng.random((is_occluded.sum(), 1, 1), np.float32)
            masks = sample_crops(self._occlusion_texture, pixels[is_occluded].shape, rng)
            pixels[is_occluded] *= 1 - depths * masks
        if config.contrast:
            offsets = rng.uniform(-config.contrast, config.contrast, clutter_levels.shape)
            exponent_offsets = offsets.astype(np.float32)
            pixels = adjust_contrast(pixels, exponent_offsets)
            clutter_levels = adjust_contrast(clutter_levels, exponent_offsets)
        if config.defocus and np.iscomplexobj(pixels):
            pixels = apply_defocus(pixels, config.defocus, rng)
        if config.clutter:
            pixels = add_noise(pixels, self._speckle, config.clutter * clutter_levels, rng)
        if config.noise:
            is_noisy = rng.random(len(pixels)) < _NOISE_PROBABILITY
            pixels[is_noisy] = add_noise(
                pixels[is_noisy], self._white_noise, config.noise * clutter_levels[is_noisy], rng
            )
        is_mirrored = rng.random(len(pixels)) < config.mirror
        pixels[is_mirrored] = pixels[is_mirrored, :, ::-1]
        return pixels

    def _augment_scene(
        self, pixels: Pixels, clutter_levels: Floats, chunk: slice, rng: np.random.Generator
    ) -> tuple[Pixels, Floats]:
        """Apply the augmentations that need a 2-D image; return the pixels and clutter levels.

        These are the clutter gain, moved scatterers, the depression angle, shadow stretching and
        rotation.
        """
        config = self._config
        if max_gain_db := config.ground_db + CLUTTER_GAIN_DB * config.depression:
            decibels = rng.uniform(-config.ground_db, max_gain_db, clutter_levels.shape)
            gains = np.asarray(10 ** (decibels / 20), np.float32)
            pixels = pixels + (gains - 1) * self._clutter_images[chunk]
            clutter_levels = gains * clutter_levels
        if config.scatterers:
            pixels = move_scatterers(pixels, self._bright_positions[chunk], config.scatterers, rng)
        if config.depression:
            pixels = self._depression.transform_chips(
                pixels,
                chunk,
                config.depression,
                deck_texture=sample_crops(self._deck_texture, pixels.shape, rng),
                clutter=self._sample_clutter(pixels.shape, clutter_levels, rng),
                rng=rng,
            )
        if config.shadow:
            pixels = stretch_shadows(pixels, self._bright_positions[chunk], config.shadow, rng)
        if config.turn_deg:
            pixels = rotate_chips(pixels, config.turn_deg, rng)
        return pixels, clutter_levels

    def _sample_clutter(
        self, shape: tuple[int, ...], clutter_levels: Floats, rng: np.random.Generator
    ) -> Pixels:
        """Return speckle of `shape` whose median amplitude is each chip's clutter level."""
        clutter: Pixels = clutter_levels * sample_crops(self._clutter_texture, shape, rng)
        return clutter


def _compute_target_masks(windows: Pixels, clutter_levels: Floats) -> Floats:
    """Return soft masks of `windows` (chip, range, cross-range): 1 on the target, 0 on clutter."""
    local_levels = compute_local_mean(np.abs(windows)) / np.maximum(clutter_levels, 1e-6)
    masks: Floats = 0.5 + 0.5 * np.tanh(2.5 * (local_levels - _TARGET_THRESHOLD))
    return masks


def _find_brightest_pixels(window: Pixels, count: int) -> NDArray[np.intp]:
    """Return the row and column of the `count` brightest pixels of `window`, shape (count, 2)."""
    flat_indices = np.argpartition(np.abs(window), -count, axis=None)[-count:]
    return np.column_stack(np.unravel_index(flat_indices, window.shape))


def _estimate_clutter_level(window: Pixels, preprocessor: Preprocessor) -> float:
    """Return the median amplitude; for precomputed HRRPs, the median change between range cells."""
    amplitude = np.abs(window)
    # A profile's noise floor sums many speckle samples, so its ripple is used instead of its level.
    is_profile = preprocessor.trained_on == "profiles"
    return float(np.median(np.abs(np.diff(amplitude, axis=0)) if is_profile else amplitude))


@cache
def _generate_textures(window_size: int) -> tuple[Pixels, Pixels, Pixels, Pixels]:
    """Return complex white noise, speckle, a scatterer-scale field and an occlusion-scale field.

    The first two have unit variance; each field has unit variance in its real and its imaginary
    part. Random crops of `window_size` pixels are much cheaper than generating new noise.
    """
    size = _TEXTURE_SIZE + window_size
    real, imaginary = np.random.default_rng(0).standard_normal((2, size, size))
    frequency = np.fft.fftfreq(size)

    def blur_noise(sigma_pixels: float) -> Pixels:
        """Return the noise after a Gaussian low-pass filter, normalised to unit variance."""
        response = np.exp(-2 * (np.pi * sigma_pixels * frequency) ** 2)
        texture = np.fft.ifft2((real + 1j * imaginary) * np.outer(response, response))
        return np.asarray(texture / texture.std(), np.complex64)

    return blur_noise(0), blur_noise(0.5), blur_noise(1.5) * 2**0.5, blur_noise(12) * 2**0.5
