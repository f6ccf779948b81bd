import pytest

from rangeline.training.evaluation.reliability import compute_calibration_bins


def test_bins_omit_empty_ranges_and_include_full_confidence_in_the_last():
    bins = compute_calibration_bins([0.52, 0.58, 0.9, 1.0], [True, False, True, False])
    assert bins.counts.tolist() == [2, 2]
    assert bins.mean_confidences == pytest.approx([0.55, 0.95])
    assert bins.accuracies == pytest.approx([0.5, 0.5])
    assert bins.expected_calibration_error == pytest.approx((0.05 + 0.45) / 2)
