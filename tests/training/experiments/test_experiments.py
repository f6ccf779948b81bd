import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from rangeline.shared.errors import InvalidInputError, NotFoundError
from rangeline.training.data import load_dataset
from rangeline.training.experiments import (
    EXPERIMENTS,
    InputDatasets,
    find_experiment,
    prepare_experiment,
    write_experiment_report,
)
from rangeline.training.experiments.runner import execute_run
from rangeline.training.trainer.batches import BatchSampler
from support.harness import run_cli_in_process

REPRODUCTIONS = {name: spec for name, spec in EXPERIMENTS.items() if spec.is_reproduction}
PATTERN_AND_PUBLISHED_CELLS = {
    "comparison": ("gru", "| 96.17 |"),
    "lengths": ("tcn/length=2", "| 82.54 |"),
    "fractions": ("tcn/percent=5", "| 95.63 |"),
    "positions": ("t5", "| 99.64 |"),
    "sweep": ("E=64/M=1/L=2", "| - |"),
    "cnns": ("shufflenet*0.5x", "| 96.41 | 98.62 |"),
    "sample": ("shufflenet*0.5x", "| 87.28 | 91.38 |"),
}


def build_experiment(name, pattern, training, test, variants=None, **overrides):
    spec = find_experiment(name).filter_runs([pattern])
    inputs = InputDatasets(training=training, test=test, variants=variants)
    return prepare_experiment(spec, inputs, overrides=overrides)


def replace_ground_truth(data, **fields):
    examples = (
        replace(example, truth=replace(example.truth, **fields)) for example in data.examples
    )
    return replace(data, examples=tuple(examples))


def concatenate_datasets(first, second):
    return replace(first, examples=first.examples + second.examples)


@pytest.fixture(scope="module")
def sample_tree(tmp_path_factory, sim_few, sim_test):
    """Simulated chips as PNG images, with SAMPLE's directory layout and file names."""
    root = tmp_path_factory.mktemp("SAMPLE") / "png_images" / "qpm"
    for origin, data in ("synth", sim_few), ("real", sim_test.select_examples(range(0, 96, 8))):
        for example in data.examples:
            azimuth = f"{example.truth.azimuth_deg:06.2f}".replace(".", "_")
            name = f"{example.label}_{origin}_A_elevDeg_017_azCenter_{azimuth}_serial_1.png"
            intensities = np.sqrt(np.abs(example.chip.pixels)).T
            (directory := root / origin / example.label).mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * intensities / intensities.max()).astype(np.uint8)).save(
                directory / name
            )
    return root


def test_reproductions_include_every_published_run():
    run_counts = {
        name: len({run.name for run in spec.runs}) for name, spec in REPRODUCTIONS.items()
    }
    assert list(run_counts.values()) == [8, 8 * 5, 8 * 6, 5, 4 * 8 * 5, 50, 53]
    assert run_counts.keys() == PATTERN_AND_PUBLISHED_CELLS.keys()


@pytest.mark.parametrize("name", REPRODUCTIONS)
def test_reproduction_report_shows_measured_and_published_accuracy(
    name, sim_few, sim_test, tmp_path
):
    pattern, published_cells = PATTERN_AND_PUBLISHED_CELLS[name]
    experiment = build_experiment(
        name, pattern, sim_few, sim_test.select_examples(range(0, 96, 8)), epochs=1
    )
    (run,) = experiment.spec.runs
    result = execute_run(run, experiment, tmp_path / "runs")
    assert result.error is None

    report_path, plot_path = write_experiment_report(experiment, [result], tmp_path)
    (row,) = (
        line for line in report_path.read_text("utf-8").splitlines() if f"| {run.name} |" in line
    )
    assert f"| {100 * result.accuracy['standard'].value:.2f} |" in row
    assert published_cells in row
    assert "4 classes, where the paper has 10" in report_path.read_text("utf-8")
    assert Image.open(plot_path).width > 1000


def test_reproduce_command_splits_sample_by_origin_and_caches_results(sample_tree, tmp_path):
    command = ["reproduce", "sample", "--data", sample_tree, "--test", sample_tree, "--epochs", "1"]
    command += ["--only", "shufflenet-v2-0.5x", "--out", tmp_path / "out"]
    first = run_cli_in_process(tmp_path, *command, "--json")
    assert first.exit_code == 0, first.stderr
    record = json.loads(first.stdout)
    assert record["paper"] == {"standard": 0.8728}
    assert record["caveats"] == [
        "4 classes, where the paper has 10.",
        "Training stopped after 1 of 120 epochs.",
    ]
    assert "Trained on 24 chips, tested on 12" in (tmp_path / "out/sample.md").read_text("utf-8")

    second = run_cli_in_process(tmp_path, *command)
    assert "training" in first.stderr
    assert "training" not in second.stderr
    assert f"{100 * record['accuracy']['standard']:.2f}" in second.stdout
    assert "Not comparable with the paper" in second.stdout
    assert max(map(len, second.stdout.splitlines())) <= 80


def test_interrupted_run_resumes_and_changed_data_or_recipe_retrains(sim_few, tmp_path):
    def run_and_list_epochs(experiment, stop_after=None):
        """Execute the first run, and return the numbers of the epochs that were trained."""
        epochs = []

        def record_epoch(progress):
            if progress.validation_accuracy is not None:
                epochs.append(progress.epoch)
                if progress.epoch == stop_after:
                    raise KeyboardInterrupt

        execute_run(experiment.spec.runs[0], experiment, tmp_path, record_epoch)
        return epochs

    experiment = build_experiment("lengths", "tcn/length=1", sim_few, sim_few, epochs=2)
    with pytest.raises(KeyboardInterrupt):
        run_and_list_epochs(experiment, stop_after=1)
    assert run_and_list_epochs(experiment) == [2]
    assert run_and_list_epochs(experiment) == []
    assert run_and_list_epochs(replace(experiment, overrides={"epochs": 2, "seed": 1})) == [1, 2]
    smaller_set = sim_few.select_examples(range(23))
    assert run_and_list_epochs(replace(experiment, training_set=smaller_set)) == [1, 2]


def test_default_model_experiments_reuse_models_and_average_over_seeds(sim_few, sim_test, tmp_path):
    test_set = sim_few.select_examples(range(0, 24, 2))
    other_vehicles = sim_test.select_examples(range(0, 96, 8))
    datasets = sim_few, test_set, replace_ground_truth(other_vehicles, serial="2")
    experiment = build_experiment("accuracy", "sarnet/seed=[01]", *datasets, epochs=1)
    results = [execute_run(run, experiment, tmp_path) for run in experiment.spec.runs]
    (report_path,) = write_experiment_report(experiment, results, tmp_path)
    seed_accuracies = [100 * result.figures["variants, stream"][1] for result in results]
    mean, stdev = np.mean(seed_accuracies), np.std(seed_accuracies, ddof=1)
    row = f"| variants, stream | {mean:.2f} ± {stdev:.2f} |"
    assert row in report_path.read_text("utf-8")

    progress_events = []
    experiment = build_experiment("robustness", "sarnet/seed=0", sim_few, test_set, epochs=1)
    (run,) = experiment.spec.runs
    metrics = execute_run(run, experiment, tmp_path, progress_events.append).figures
    assert not progress_events
    assert metrics["as recorded"][1] == results[0].figures["test, stream"][1]
    assert metrics["noise alone, labelled"][16] == 0


def test_diverged_run_is_reported_as_failed_and_not_cached(sim_few, tmp_path):
    diverging_recipe = {"epochs": 3, "learning_rate": 1e6, "optimizer": "sgd"}
    experiment = build_experiment("lengths", "tcn/length=1", sim_few, sim_few, **diverging_recipe)
    result = execute_run(experiment.spec.runs[0], experiment, tmp_path)
    assert "learning_rate" in result.error
    assert not list(tmp_path.glob("*.json"))
    report_path, _ = write_experiment_report(experiment, [result], tmp_path)
    assert "| failed |" in report_path.read_text("utf-8")


def test_training_fraction_selects_the_same_sequences_in_every_epoch(sim_few):
    experiment = build_experiment("fractions", "tcn/percent=10", sim_few, sim_few)
    batches = BatchSampler(
        experiment.resolve_architecture(experiment.spec.runs[0]), sim_few, sim_few.classes
    )
    epochs = (batches.sample_epoch(np.random.default_rng(seed)) for seed in range(2))
    sequences = [
        sequence.tobytes() for epoch in epochs for batch in epoch for sequence in batch.inputs
    ]
    assert len(sequences) == 2 * 240
    assert len(set(sequences)) == 24


def test_paper_datasets_are_selected_from_a_superset(sim_few, sim_test):
    at_30_deg = replace_ground_truth(sim_test, depression_deg=30)
    other_vehicle = replace_ground_truth(sim_few, serial="2")
    test_set = concatenate_datasets(
        concatenate_datasets(sim_test, at_30_deg),
        replace_ground_truth(other_vehicle, depression_deg=15),
    )
    experiment = build_experiment(
        "comparison", "gru", concatenate_datasets(sim_few, at_30_deg), test_set, sim_test
    )
    assert experiment.training_set.examples == sim_few.examples
    assert experiment.test_sets["standard"].examples == sim_test.examples
    assert len(experiment.test_sets["variants"].examples) == 96 + 24


def test_caveats_name_each_deviation_from_the_paper(sim_few):
    without_azimuth = replace_ground_truth(sim_few, azimuth_deg=None)
    experiment = build_experiment(
        "comparison", "gru", without_azimuth, without_azimuth, batch_size=8
    )
    caveats = " ".join(experiment.list_caveats())
    for caveat in "no azimuth", "24 test chips are also training", "synthetic", "batch_size":
        assert caveat in caveats
    assert experiment.protocol == "sets"
    assert experiment.resolve_architecture(experiment.spec.runs[0]).recipe.sequences == "stream"


def test_full_ten_class_benchmark_is_comparable_for_image_networks(real_data_directory):
    datasets = (
        load_dataset(real_data_directory / "mstar10", purpose=split) for split in ("train", "test")
    )
    assert build_experiment("cnns", "vgg11", *datasets).list_caveats() == []


def test_invalid_arguments_are_rejected_before_training(sim_few):
    with pytest.raises(NotFoundError, match="Did you mean 'lengths'"):
        find_experiment("length")
    with pytest.raises(NotFoundError, match="Did you mean 'lstm'"):
        find_experiment("lengths").filter_runs(["gru", "lsmt"])
    with pytest.raises(InvalidInputError, match="Did you mean 'epochs'"):
        build_experiment("sweep", "*", sim_few, sim_few, epoch=1)
    with pytest.raises(InvalidInputError, match="holds out the class '2s1'"):
        build_experiment("unknowns", "sarnet", sim_few, sim_few)
    with pytest.raises(InvalidInputError, match="no variant vehicles"):
        build_experiment("cnns", "vgg11", sim_few, sim_few, sim_few)
