from pathlib import Path

import numpy as np
import pytest

from rangeline.shared.chips import GroundTruth
from rangeline.shared.models import Recognition
from rangeline.training.data import Example
from rangeline.training.evaluation.confidence_intervals import estimate_accuracy
from rangeline.training.evaluation.results import TrackResult

EXAMPLES = [
    Example(path=Path(str(index)), label="a", chip=None, truth=GroundTruth())
    for index in range(600)
]


def build_results(logits):
    """Return one vehicle's tracks, each correct if its logit in `logits` is positive."""
    probabilities = (1 / (1 + np.exp(-logits))).tolist()
    return [
        TrackResult(
            first_example=example,
            true_label="a",
            recognition=Recognition(label="a", probabilities={"a": p, "b": 1 - p}, chips=1),
        )
        for example, p in zip(EXAMPLES, probabilities, strict=True)
    ]


@pytest.mark.parametrize("correlation_length", [1, 20])
def test_intervals_cover_true_accuracy_with_correlated_errors(correlation_length):
    rng, true_accuracy = np.random.default_rng(0), 0.8413  # P(X > 0) for X ~ N(1, 1).
    noises = (rng.standard_normal(600 + correlation_length - 1) for _ in range(200))
    simulations = [
        1 + np.convolve(noise, np.ones(correlation_length) / correlation_length**0.5, "valid")
        for noise in noises
    ]
    estimates = [estimate_accuracy(build_results(logits), 1) for logits in simulations]

    assert (
        np.mean([estimate.low <= true_accuracy <= estimate.high for estimate in estimates]) >= 0.9
    )
    binomial_half_width = 1.96 * (true_accuracy * (1 - true_accuracy) / 600) ** 0.5
    if correlation_length == 1:
        assert (
            np.mean([estimate.high - estimate.low for estimate in estimates])
            < 2.6 * binomial_half_width
        )
    else:
        assert (
            np.mean(
                [
                    abs(estimate.value - true_accuracy) < binomial_half_width
                    for estimate in estimates
                ]
            )
            < 0.6
        )


def test_interval_without_errors_is_wide_but_no_wider_than_with_one_error():
    logits = 5 + np.random.default_rng(0).random(600)
    error_free = estimate_accuracy(build_results(logits), 1)
    logits[0] = -1
    assert (
        estimate_accuracy(build_results(logits), 1).low - 0.01
        < error_free.low
        < error_free.high
        == 1
    )


def test_overlapping_tracks_reduce_effective_sample_size():
    results = build_results(5 + np.random.default_rng(0).random(600))
    assert estimate_accuracy(results, 32).low < 0.85 < 0.98 < estimate_accuracy(results, 1).low
