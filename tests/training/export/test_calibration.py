"""Calibration, out-of-distribution rejection and ensembles, on simulated chips."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangeline.shared.chips import Chip
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.models.recognizer import Recognizer
from rangeline.shared.read_options import Reading
from rangeline.training.data.track_protocols import build_stream_tracks
from rangeline.training.evaluation.evaluate import evaluate_model
from rangeline.training.export.calibration import fit_temperature
from rangeline.training.export.ensembles import build_ensemble
from rangeline.training.simulator import Vehicle, simulate_chip


@pytest.fixture(scope="module")
def store(sim_store):
    build_ensemble(["rlat", "sarnet"], "both", sim_store)
    return sim_store


def get_labelled_fraction(model, chips, length):
    """Return the fraction of tracks of `length` that are accepted as in-distribution."""
    preprocessed_chips = [model.manifest.preprocess_chip(chip) for chip in chips]
    recognitions = Recognizer(model).recognize(
        preprocessed_chips, build_stream_tracks([range(len(chips))], length)
    )
    return np.mean([recognition.label is not None for recognition in recognitions])


@given(st.floats(0.05, 20))
def test_fit_recovers_the_temperature_applied_to_logits(temperature):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (1000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    fitted = fit_temperature(logits * temperature, labels, independent_sample_count=1000)
    assert fitted == pytest.approx(temperature, rel=0.15)


def test_label_smoothing_limits_confidence_on_few_samples():
    temperature = fit_temperature(np.eye(2), np.arange(2), independent_sample_count=18)
    assert 1 / (1 + np.exp(-1 / temperature)) == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize("name", ["rlat", "sarnet", "both"])
def test_in_distribution_targets_are_labelled_and_calibrated(name, store, sim_test):
    evaluation = evaluate_model(store.open_model(name), sim_test)
    assert max(evaluation.rejected.values()) < 0.1
    assert max(evaluation.calibration_error.values()) < 0.12


@pytest.mark.parametrize("name", ["rlat", "sarnet", "both"])
@pytest.mark.parametrize("length", [1, 16])
def test_clutter_and_noise_are_rejected(name, length, store):
    rng = np.random.default_rng(0)
    clutter = [simulate_chip(None, 0, 15, rng) for _ in range(40)]
    samples = rng.standard_normal((40, 128, 256), np.float32).view(np.complex64)
    noise = [Chip(pixels=pixels, kind="complex") for pixels in samples]
    assert get_labelled_fraction(store.open_model(name), clutter, length) <= 0.05
    assert get_labelled_fraction(store.open_model(name), noise, length) <= 0.05


def test_one_occluded_chip_does_not_reject_its_track(store, sim_test):
    chips = [sim_test.examples[index].chip for index in sim_test.group_by_vehicle()[0]]
    chips[0] = simulate_chip(None, 0, 15, np.random.default_rng(0))
    assert get_labelled_fraction(store.open_model("sarnet"), chips, 16) == 1


def test_out_of_distribution_vehicle_is_mostly_rejected(store):
    ood_vehicle = Vehicle(name="barge", length_m=10.0, width_m=6.5, height_m=1.0)
    rng = np.random.default_rng(0)
    chips = [simulate_chip(ood_vehicle, azimuth, 15, rng) for azimuth in range(0, 360, 9)]
    assert get_labelled_fraction(store.open_model("sarnet"), chips, 1) < 0.5


def test_evaluation_scores_classes_that_the_model_lacks(store, sim_test):
    clutter = simulate_chip(None, 0, 15, np.random.default_rng(0))
    ood_example = replace(sim_test.examples[0], label="field", chip=clutter)
    data = replace(sim_test, examples=(*sim_test.examples[::12], ood_example))
    evaluation = evaluate_model(store.open_model("sarnet"), data, lengths=[1])
    assert (evaluation.auroc[1], evaluation.unknown_labelled[1]) == (1, 0)


@pytest.mark.parametrize("name", ["rlat", "sarnet"])
def test_threshold_does_not_tighten_with_track_length(name, store):
    calibration = store.open_model(name).manifest.members[0].calibration
    assert np.ptp(calibration.threshold) < 0.1 * calibration.familiarity_scale


def test_rlat_has_separate_features_for_each_chip_of_a_track(store, sim_test):
    model = store.open_model("rlat")
    chips = [model.manifest.preprocess_chip(example.chip) for example in sim_test.examples[:8]]
    graph = Recognizer(model).graphs[0]
    chip_features = graph.compute_outputs([chip[0] for chip in chips], ["features"])
    sequence = np.concatenate([chip[0] for chip in chips])
    track_features = graph.compute_outputs([sequence], ["features"])
    np.testing.assert_allclose(track_features.reshape(8, -1), chip_features, atol=1e-4)


def test_ensemble_probabilities_are_the_geometric_mean_of_its_members(store, sim_test):
    def compute_probabilities(name):
        results = evaluate_model(store.open_model(name), sim_test, lengths=[4]).results[4]
        return np.array([list(result.recognition.probabilities.values()) for result in results])

    geometric_mean = np.sqrt(compute_probabilities("rlat") * compute_probabilities("sarnet"))
    np.testing.assert_allclose(
        compute_probabilities("both"),
        geometric_mean / geometric_mean.sum(1, keepdims=True),
        atol=1e-5,
    )


@pytest.mark.parametrize("protocol", ["stream", "blocks", "sets"])
def test_evaluation_counts_chips_that_overlap_the_training_set(
    protocol, store, sim_train, sim_test
):
    mixed = replace(sim_test, examples=sim_test.examples[::8] + sim_train.examples[:3])
    evaluation = evaluate_model(store.open_model("both"), mixed, protocol, [1, 4])
    assert evaluation.training_overlap_count == 3
    assert len(evaluation.results[4]) == 15
    assert all(result.true_label == result.first_example.label for result in evaluation.results[4])


def test_incompatible_models_cannot_form_an_ensemble(store, empty_store):
    model = store.open_model("rlat")
    files = {file: model.read_file(file) for file in model.manifest.sha256}
    for name, overrides in {
        "power": {"reading": Reading(scaling="power")},
        "decibel": {"reading": Reading(scaling="decibel")},
        "other": {"classes": ("a", "b", "c", "d")},
    }.items():
        empty_store.publish_model(name, msgspec.structs.replace(model.manifest, **overrides), files)
    for refs, message in [
        (["power", "power@1"], "two or more different"),
        (["power", "other"], "same classes"),
        (["power", "decibel"], "read files alike"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            build_ensemble(refs, "joined", empty_store)
