"""The waiting-time distribution of a first-in, first-out M/G/1 queue."""

import math
from collections.abc import Sequence
from typing import Final

import numpy as np

_GRID_SIZE: Final = 256
# Exponential damping suppresses wrap-around aliasing in the FFT.
_DAMPING: Final = np.exp(-16 * np.arange(_GRID_SIZE) / (2 * _GRID_SIZE))
_EDGES: Final = np.arange(-1.0, _GRID_SIZE + 1).clip(0)
"""Bin edges in grid steps, with one extra edge before the origin."""
_WAITS: Final = (np.arange(_GRID_SIZE + 1) - 0.5).clip(0)
"""Waiting times in grid steps: zero, then the midpoint of each bin."""


def compute_tail_wait_ms(
    loads: Sequence[float], inference_ms: Sequence[float], tail_probability: float
) -> float:
    """Return the queueing delay that a frame exceeds with probability `tail_probability`.

    Frame class i has the deterministic service time `inference_ms[i]` and contributes the
    utilisation `loads[i]`. The loads must sum to less than 1.
    """
    utilisation = sum(loads)
    if utilisation <= tail_probability:
        return 0.0
    # Kingman's bound, assuming the longest service time for every frame.
    horizon_ms = max(inference_ms) * (1 + math.log(tail_probability) / math.log(utilisation))
    while True:
        wait_ms = _compute_wait_quantile(horizon_ms, loads, inference_ms, tail_probability)
        if wait_ms > horizon_ms / 8 or horizon_ms < min(inference_ms) / 8:
            return wait_ms
        horizon_ms /= 4  # refine the grid


def _compute_wait_quantile(
    horizon_ms: float,
    loads: Sequence[float],
    inference_ms: Sequence[float],
    tail_probability: float,
) -> float:
    """Return the tail quantile of the queueing delay, on a grid from 0 to `horizon_ms`.

    By the Pollaczek–Khinchine formula, the delay is a geometric sum of residual service times,
    whose distribution is computed with an FFT.
    """
    step_ms = horizon_ms / _GRID_SIZE
    steps = np.array(inference_ms)[:, np.newaxis] / step_ms
    # The residual is uniform. Differencing its integral twice preserves its mean on a coarse grid.
    integral = np.where(steps > _EDGES, _EDGES**2 / (2 * steps), _EDGES - steps / 2)
    residual_density = np.diff(np.dot(loads, integral), 2)
    idle_probability = 1 - sum(loads)
    spectrum = idle_probability / (1 - np.fft.rfft(residual_density * _DAMPING, 2 * _GRID_SIZE))
    cdf = np.cumsum(np.fft.irfft(spectrum)[:_GRID_SIZE] / _DAMPING)
    return step_ms * float(
        np.interp(1 - tail_probability, np.append(idle_probability, cdf), _WAITS)
    )
