import json
from functools import partial

import pytest
from msgspec.structs import replace

from rangeline.shared.errors import RangelineError
from rangeline.shared.models import Provenance
from support.harness import run_cli_in_process


@pytest.fixture
def run_command(sim_store):
    return partial(run_cli_in_process, sim_store.root.parent)


def test_train_options_override_the_recipe_file(run_command, sim_store, sim_few, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text("epochs = 50\nbatch_size = 8\n[network]\nposition = 't5'\n")
    options = "--name", "custom", "--recipe", recipe, "--epochs", 2, "--seed", 7
    result = run_command("train", "rlat", "--data", sim_few.root, *options, "--json")
    assert json.loads(result.stdout).items() >= {"model": "custom", "version": 1}.items()
    assert "training 100%" in result.stderr
    stored_recipe = sim_store.open_model("custom").manifest.provenance.recipe
    assert (stored_recipe["epochs"], stored_recipe["seed"], stored_recipe["batch_size"]) == (
        2,
        7,
        8,
    )
    assert stored_recipe["network"]["position"] == "t5"
    second_result = run_command("train", "rlat", "--data", sim_few.root, *options)
    assert "rangeline models promote custom@2" in second_result.stdout


def test_local_search_stores_a_model_and_writes_its_report(run_command, sim_few, tmp_path):
    report_path = tmp_path / "search.html"
    options = "--name", "tuned", "--trials", 1, "--epochs", 1, "--report", report_path
    result = run_command("search", "rlat", "--data", sim_few.root, *options, "--json")
    output = json.loads(result.stdout)
    assert (output["model"], output["trials"]["complete"]) == ("tuned", 1)
    assert "studies.db" in result.stderr
    assert "Rangeline search" in report_path.read_text()


def test_promoting_the_worse_of_two_versions_warns(run_command, sim_store):
    model = sim_store.open_model("rlat")
    files = {file: model.read_file(file) for file in model.manifest.sha256}
    for accuracy, data in (0.9, "one"), (0.8, "one"), (0.7, "another"):
        provenance = Provenance(data_fingerprint=data, validation_accuracy={"1": accuracy})
        sim_store.publish_model("versioned", replace(model.manifest, provenance=provenance), files)
    warnings = [
        run_command("models", "promote", f"versioned@{version}").stderr for version in (2, 1, 3)
    ]
    assert warnings == [
        "warning: its validation accuracy is 80.0%, and version 1's is 90.0%.\n",
        "",
        "",
    ]


def test_unknown_recipe_key_error_names_the_file(run_command, sim_few, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text("learningrate = 0.1")
    with pytest.raises(RangelineError, match=r"recipe\.toml: .*Did you mean 'learning_rate'"):
        run_command("train", "rlat", "--data", sim_few.root, "--name", "m", "--recipe", recipe)


def test_train_without_torch_names_the_extra_to_install(run_command, sim_few, monkeypatch):
    monkeypatch.setattr("rangeline.services.cli.request_files.find_spec", lambda module: None)
    with pytest.raises(RangelineError, match=r"pip install '\.\[train\]'"):
        run_command("train", "rlat", "--data", sim_few.root, "--name", "m")


def test_evaluate_warns_on_stderr_about_training_chips(run_command, sim_train):
    result = run_command("evaluate", "sarnet", "--data", sim_train.root, "--json")
    assert list(json.loads(result.stdout)["accuracy"]) == ["1", "2", "4", "8", "16", "32"]
    assert "288 of these 288 chips" in result.stderr


def test_imported_network_can_be_an_ensemble_member(run_command, sim_store, sim_test, sim_few):
    graph = sim_store.open_model("sarnet").directory / "network.onnx"
    run_command("models", "import", graph, "--name", "imported", "--data", sim_test.root)
    run_command("models", "ensemble", "rlat", "imported@1", "--name", "pair")
    table = run_command("evaluate", "pair", "--data", sim_few.root, "--protocol", "sets").stdout
    assert "pair@1 on 24 synthetic chips" in table
    assert max(map(len, table.splitlines())) <= 80


def test_architectures_lists_the_input_kinds(run_command):
    rows = map(json.loads, run_command("architectures", "--json").stdout.splitlines())
    inputs = {row["name"]: row["input"] for row in rows}
    assert (inputs["rlat"], inputs["sarnet"]) == ("sequence", "image")
