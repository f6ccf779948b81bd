import csv
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial

import msgspec
import pytest
from sklearn.metrics import roc_auc_score

from rangeline.services.cli.output.evaluations import print_evaluation_metrics
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.models import Calibration, Recognition
from rangeline.training.evaluation.evaluate import evaluate_model
from rangeline.training.evaluation.metrics import compute_metrics, parse_job_result
from rangeline.training.evaluation.request_execution import evaluate_request
from rangeline.training.evaluation.results import TrackResult, compute_auroc
from rangeline.training.reports import render_evaluation_report
from rangeline.training.requests import EvaluationRequest, ignore_progress
from support.harness import run_cli_in_process

FORMULA = "=SUM(1;2)"


@pytest.fixture(scope="module")
def data_directory(sim_directory, tmp_path_factory):
    """Six chips of each of three known classes, and of the unknown class `FORMULA`."""
    root = shutil.copytree(sim_directory / "few", tmp_path_factory.mktemp("evaluate") / "chips")
    (root / "tank").rename(root / FORMULA)
    return root


@pytest.fixture
def run_evaluate(sim_store, data_directory):
    return partial(run_cli_in_process, sim_store.root.parent, "evaluate", "--data", data_directory)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_metrics_separate_known_from_unknown_classes_and_match_the_csv(run_evaluate, tmp_path):
    result = run_evaluate("sarnet", "--json", "--csv", tmp_path / "chips.csv", "--threshold", 0.8)
    metrics, rows = json.loads(result.stdout), read_csv(tmp_path / "chips.csv")
    assert metrics["unknown_classes"] == [FORMULA]
    assert f"Treated as unknown vehicles: {FORMULA}." in result.stderr
    assert (metrics["tracks"]["1"], metrics["unknown_tracks"]["1"]) == (24, 6)

    is_known = [row["known"] == "True" for row in rows]
    scores = [float(row["in_distribution_score"]) for row in rows]
    assert [bool(row["label"]) for row in rows] == [score >= 0.8 for score in scores]
    assert metrics["auroc"]["1"] == pytest.approx(roc_auc_score(is_known, scores))
    known, unknown = ([row for row in rows if row["known"] == key] for key in ("True", "False"))
    for key, column in ("accuracy", "most_probable_class"), ("labelled_correctly", "label"):
        assert metrics[key]["1"] == sum(row[column] == row["true_class"] for row in known) / 18
    assert 0 < metrics["rejected"]["1"] == sum(not row["label"] for row in known) / 18 < 1
    outcomes = "labelled_correctly", "labelled_wrongly", "rejected"
    assert sum(metrics[key]["4"] for key in outcomes) == pytest.approx(1)
    labelled_fraction = sum(bool(row["label"]) for row in unknown) / 6
    assert metrics["unknown_labelled"]["1"] == labelled_fraction > 0
    assert metrics["by_class"][FORMULA]["labelled_wrongly"]["1"] == labelled_fraction


def test_csv_escapes_formulas_and_has_one_row_per_model_and_chip(run_evaluate, tmp_path):
    result = run_evaluate("rlat", "sarnet", "--protocol", "blocks", "--csv", tmp_path / "chips.csv")
    rows = read_csv(tmp_path / "chips.csv")
    assert [row["model"] for row in rows] == ["rlat@1"] * 24 + ["sarnet@1"] * 24
    assert rows[0]["true_class"] == f"'{FORMULA}"
    assert rows[0]["file"].startswith(f"'{FORMULA}/")
    probabilities = (float(value) for key, value in rows[0].items() if key.startswith("probabil"))
    assert sum(probabilities) == pytest.approx(1)
    assert f"Unknown to sarnet@1: {FORMULA}" in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


def test_compared_models_use_one_dataset_and_match_separate_evaluations(
    run_evaluate, sim_store, data_directory
):
    separate_outputs = [run_evaluate(name, "--json").stdout for name in ("rlat", "sarnet")]
    assert run_evaluate("rlat", "sarnet", "--json").stdout == "".join(separate_outputs)
    request = EvaluationRequest(model="rlat", other_models=("sarnet",), data=str(data_directory))
    models = [sim_store.open_model(name) for name in ("rlat", "sarnet")]
    first, second = evaluate_request(request, models, ignore_progress)
    assert first.data is second.data


def test_only_unknown_classes_have_no_accuracy_or_auroc(run_evaluate):
    metrics = json.loads(run_evaluate("rlat", "--class", FORMULA, "--json").stdout)
    assert metrics["accuracy"] == metrics["calibration_error"] == metrics["auroc"] == {}
    assert len(metrics["unknown_labelled"]) == 6
    assert f"Unknown classes: {FORMULA}" in run_evaluate("rlat", "--class", FORMULA).stdout


def test_model_without_a_score_labels_every_unknown_track(sim_store, sim_few):
    model = sim_store.open_model("rlat")
    member = msgspec.structs.replace(model.manifest.members[0], calibration=Calibration())
    model = replace(model, manifest=msgspec.structs.replace(model.manifest, members=(member,)))
    examples = sim_few.examples[0], replace(sim_few.examples[1], label="boat")
    evaluation = evaluate_model(model, replace(sim_few, examples=examples), lengths=[1])
    metrics = compute_metrics(evaluation)
    assert (metrics.unknown_labelled, metrics.auroc) == ({1: 1.0}, {})
    assert "has no in-distribution score" in render_evaluation_report(evaluation)


def test_auroc_counts_a_tie_as_half():
    def build_results(*scores):
        recognitions = (
            Recognition(label=None, probabilities={}, chips=1, in_distribution_score=score)
            for score in scores
        )
        build_result = partial(TrackResult, first_example=None, true_label="a")
        return {1: [build_result(recognition=recognition) for recognition in recognitions]}

    assert compute_auroc(build_results(0.0, 2.0), build_results(0.0, 1.0)) == {1: 2.5 / 4}


def test_invalid_arguments_are_rejected(run_evaluate, tmp_path):
    for arguments, message in (
        (["rlat@1"], "rlat@1 is listed twice"),
        (["--threshold", "inf"], "must be a finite number"),
        (["--csv", tmp_path], "is a directory"),
        (["--csv", tmp_path / "a", "--report", tmp_path / "a"], "different files"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            run_evaluate("rlat", *arguments)


def test_job_result_of_release_0_3_0_is_printed(capsys):
    result = {"model": "m", "version": 1, "protocol": "stream", "chips": 8, "skipped": {}}
    result |= {"synthetic": False, "seen_in_training": 0, "tracks": {"1": 8}}
    result |= {"accuracy": {"1": 0.75}, "rejected": {"1": 0}, "calibration_error": {"1": 0.1}}
    print_evaluation_metrics(parse_job_result(result))
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line.split() == ["1", "8", "75.00%", "0.00%", "10.00%"]


def test_evaluation_imports_nothing_from_the_train_extra(sim_store, data_directory, tmp_path):
    blocked = "torch", "sklearn", "scipy", "matplotlib", "jinja2", "optuna", "safetensors"
    script = f"import sys; sys.modules |= dict.fromkeys({blocked}); import rangeline.__main__"
    arguments = "evaluate", "rlat", "--data", data_directory, "--csv", tmp_path / "chips.csv"
    environment = os.environ | {"RANGELINE_HOME": str(sim_store.root.parent)}
    command = [sys.executable, "-c", script, *arguments]
    assert "AUROC" in subprocess.check_output(command, env=environment, text=True)
