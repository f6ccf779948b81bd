"""`calibrate`, and the behaviour that all derivations share."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from rangeline.shared.errors import InvalidInputError, NotFoundError
from rangeline.shared.models.recognizer import Recognizer
from rangeline.shared.read_options import Reading
from rangeline.training.export.ensembles import build_ensemble
from rangeline.training.requests import AdaptationRequest, CalibrationRequest, FinetuningRequest
from rangeline.training.transfer.recalibration import fit_thresholds


def count_rejected_chips(model, data):
    chips = [model.manifest.preprocess_chip(example.chip) for example in data.examples]
    recognitions = Recognizer(model).recognize(chips, [[index] for index in range(len(chips))])
    return sum(recognition.label is None for recognition in recognitions)


@pytest.mark.parametrize(("name", "rate"), [("rlat", None), ("sarnet", 0.25), ("pair", 0.125)])
def test_requested_rate_holds_for_the_whole_model(derive, store, sim_test, name, rate):
    build_ensemble(["rlat", "sarnet"], "pair", store)
    parent = store.open_model(name)
    child, summary = derive(CalibrationRequest, name, sim_test.root, false_rejection_rate=rate)

    expected_count = int(summary.calibration.false_rejection_rate * len(sim_test.examples))
    assert summary.calibration.false_rejection_rate == rate or rate is None
    assert count_rejected_chips(child, sim_test) == expected_count
    assert summary.calibration.rejected_fraction == expected_count / len(sim_test.examples)
    for member in child.manifest.members:
        assert np.ptp(member.calibration.threshold) < 0.2 * member.calibration.familiarity_scale
    assert child.manifest.sha256.items() > parent.manifest.sha256.items()
    assert (child.ref, child.manifest.provenance.parent) == (f"{name}@2", parent.ref)
    assert store.get_live_version(name) == 1


def test_chips_that_tie_at_the_threshold_are_accepted():
    scores = np.array([-1.5] * 5 + [*np.linspace(0, 1, 15)], np.float32)[:, np.newaxis]
    [(threshold, _)] = fit_thresholds(scores, 0.1)
    assert -1.51 < threshold < -1.5


def test_unknown_classes_are_reported_and_do_not_affect_the_fit(derive, sim_test, tmp_path):
    directory = shutil.copytree(sim_test.root / "tank", tmp_path / "chips" / "Tank").parent
    expected, _ = derive(CalibrationRequest, "sarnet", directory)
    (directory / "other").mkdir()
    for index, example in enumerate(sim_test.examples[:10]):
        np.save(directory / "other" / f"{index}.npy", example.chip.pixels.T)
    child, summary = derive(CalibrationRequest, "sarnet", directory)
    assert child.manifest.members == expected.manifest.members
    assert summary.used_chips == {"tank": 24}
    [(label, unknown)] = summary.calibration.unknown_classes.items()
    assert (label, unknown.chips) == ("other", 10)
    assert unknown.labelled_fraction < 0.5


def test_training_chips_cause_a_warning(derive, notes, sim_train):
    _, summary = derive(CalibrationRequest, "rlat", sim_train.root, name="overlapping")
    assert summary.seen_in_training == len(sim_train.examples)
    assert "chips were in the training set of rlat@1" in "".join(notes)


def test_repeated_run_returns_its_version_even_without_the_parent(derive, store, sim_few):
    first, summary = derive(CalibrationRequest, "rlat@1", sim_few.root, run="job", name="child")
    store.remove_model("rlat")
    second, repeated = derive(CalibrationRequest, "rlat@1", sim_few.root, run="job", name="child")
    assert (second.ref, repeated) == (first.ref, summary)


@pytest.mark.parametrize("rate", [0, -0.1, 0.5, 5, float("nan")])
def test_rate_out_of_range_is_rejected(rate):
    with pytest.raises(InvalidInputError, match=r"`false_rejection_rate` must be .* such as 0\.05"):
        CalibrationRequest(model="m", data="d", false_rejection_rate=rate)


def test_too_few_chips_for_the_rate_are_rejected(derive, store, sim_few):
    with pytest.raises(InvalidInputError, match=r"holds 24 chips .* 0\.01 needs at least 100"):
        derive(CalibrationRequest, "rlat", sim_few.root, false_rejection_rate=0.01)
    assert store.list_versions("rlat") == [1]


@pytest.mark.parametrize("request_type", [CalibrationRequest, FinetuningRequest, AdaptationRequest])
def test_unusable_data_stores_nothing(derive, store, request_type, tmp_path):
    root = tmp_path / "chips"
    with pytest.raises(NotFoundError, match="is not a directory"):
        derive(request_type, "rlat", root)
    (root / "tank").mkdir(parents=True)
    (root / "notes.txt").write_text("no chips")
    with pytest.raises(InvalidInputError, match=r"holds no .*chips"):
        derive(request_type, "rlat", root)

    rng = np.random.default_rng(0)
    for index in range(25):
        np.save(root / "tank" / f"{index}.npy", rng.rayleigh(size=(96, 96)).astype(np.float32))
    with pytest.raises(InvalidInputError, match=r"25 .*hold only clutter"):
        derive(request_type, "rlat", root)
    with pytest.raises(InvalidInputError, match=r"\.npy: .* cannot use precomputed range profiles"):
        derive(request_type, "rlat", root, reading=Reading(content="profiles"))
    assert store.list_versions("rlat") == [1]


def test_calibration_runs_without_the_train_extra(store, sim_few):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'safetensors', 'optuna']));"
        "from rangeline.services.cli.main import main; main()"
    )
    command = sys.executable, "-c", program, "calibrate", "rlat", "--data", sim_few.root
    environment = os.environ | {"RANGELINE_HOME": str(store.root.parent)}
    output = subprocess.check_output(command, env=environment, text=True)
    assert "Derived from rlat@1, using 24 of 24 chips" in output
    assert "rangeline models promote rlat@2" in output
