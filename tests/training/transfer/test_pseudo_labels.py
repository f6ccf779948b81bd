"""Pseudo-label selection, on synthetic features in which each vehicle is a chain of aspects."""

import numpy as np
import pytest

from rangeline.training.transfer.pseudo_labels import PseudoLabeller, compute_min_similarity

ASPECT_COUNT = 60
CLASS_COUNT = 4


def build_vehicle_features(vehicle_count, rng):
    """Return features that vary smoothly with aspect, and are independent between vehicles."""
    angles = np.linspace(0, 2 * np.pi, ASPECT_COUNT, endpoint=False)[:, np.newaxis] * [1, 2, 3]
    basis = np.hstack([np.cos(angles), np.sin(angles)])
    features = basis @ rng.standard_normal((vehicle_count, 6, 128))
    return features.reshape(-1, 128).astype(np.float32)


def select_labels(predictions, mean_scores, *, stride=1, error_rate=0.0):
    """Return the selected vehicles and labels, given each vehicle's prediction and mean score."""
    rng = np.random.default_rng(0)
    vehicles = np.arange(len(predictions)).repeat(ASPECT_COUNT)
    features = build_vehicle_features(len(predictions), rng)
    min_similarity = compute_min_similarity(features, vehicles)
    vehicles, features = vehicles[::stride], features[::stride]
    labels = np.take(predictions, vehicles)
    is_error = rng.random(len(labels)) < error_rate
    labels[is_error] = rng.integers(CLASS_COUNT, size=is_error.sum())
    scores = np.take(mean_scores, vehicles) + 0.3 * rng.standard_normal(len(vehicles))
    labeller = PseudoLabeller(features, scores.astype(np.float32), min_similarity)
    indices, labels = labeller.select_labels(4 * np.eye(CLASS_COUNT)[labels], 1.0, 0.2)
    return vehicles[indices], labels


def test_errors_on_single_chips_are_corrected_and_absent_classes_get_no_chips():
    vehicles, labels = select_labels([0, 1], [0.5, 0.5], error_rate=0.3)
    assert len(vehicles) == 2 * ASPECT_COUNT
    np.testing.assert_array_equal(labels, vehicles)


@pytest.mark.parametrize("known_score", [0.4, 1.5])
@pytest.mark.parametrize("unknown_prediction", [0, 3])
def test_unknown_vehicles_are_not_selected(known_score, unknown_prediction):
    predictions = [0, 1, unknown_prediction, unknown_prediction, unknown_prediction]
    vehicles, _ = select_labels(predictions, [known_score, known_score, -0.5, -0.5, -0.5])
    assert set(vehicles) == {0, 1}


def test_known_vehicles_are_selected_in_a_shift_that_rejects_all_of_them():
    vehicles, _ = select_labels([0, 1, 2], [-0.3, -0.7, -1.0])
    assert len(vehicles) == 3 * ASPECT_COUNT


def test_scattered_chips_of_different_vehicles_are_not_averaged():
    vehicles, labels = select_labels([0, 1, 2, 3, 0, 0], [1.0] * 6, stride=15)
    np.testing.assert_array_equal(labels, np.take([0, 1, 2, 3, 0, 0], vehicles))
    assert set(labels) == {0, 1, 2, 3}
