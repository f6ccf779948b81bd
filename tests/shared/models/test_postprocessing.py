import numpy as np
import pytest

from rangeline.shared.models import Calibration, Manifest, Member, Scores, compute_recognitions
from rangeline.shared.preprocessing import ProfilePreprocessor


def test_temperature_and_threshold_are_interpolated_by_track_length():
    calibration = Calibration(chips=(1, 4), temperature=(3.0, 1.0), threshold=(0.2, 0.6))
    member = Member(
        name="n", architecture="a", preprocessor=ProfilePreprocessor(), calibration=calibration
    )
    manifest = Manifest(classes=("a", "b"), members=(member,))
    scores = Scores(np.float32([[[0, 6, 0.5]]] * 4))
    recognitions = compute_recognitions(manifest, scores, [1, 2, 4, 1000])
    log_odds = [np.log(r.probabilities["b"] / r.probabilities["a"]) for r in recognitions]
    assert log_odds == pytest.approx([2, 3, 6, 6])
    assert [recognition.label for recognition in recognitions] == ["b", "b", None, None]


def build_manifest(*calibrations):
    members = tuple(
        Member(name="n", architecture="a", preprocessor=ProfilePreprocessor(), calibration=item)
        for item in calibrations
    )
    return Manifest(classes=("a", "b"), members=members)


def test_ensemble_score_is_the_mean_over_the_members_that_have_a_threshold():
    manifest = build_manifest(
        Calibration(threshold=(0.0,), familiarity_scale=0.5),
        Calibration(threshold=(1.0,), familiarity_scale=0.25),
        Calibration(),
    )
    scores = Scores(np.float32([[[0, 1, 0.5], [0, 1, 1.5], [0, 1, -9]]]))
    [recognition] = compute_recognitions(manifest, scores, [1])
    assert recognition.in_distribution_score == pytest.approx((1 + 2) / 2)


def test_threshold_restores_or_removes_the_label():
    manifest = build_manifest(Calibration(threshold=(1.0,)))
    [rejected] = compute_recognitions(manifest, Scores(np.float32([[[0, 1, 0.5]]])), [1])
    labels = [rejected.apply_threshold(value).label for value in (None, -0.5, -0.49, -np.inf)]
    assert labels == [None, "b", None, "b"]
    assert rejected.apply_threshold(-1).apply_threshold(0) == rejected
