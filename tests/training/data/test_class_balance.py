"""Training and validation with imbalanced classes."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rangeline.training.architectures import ARCHITECTURES
from rangeline.training.data import class_balance
from rangeline.training.data.splits import ValidationSet
from rangeline.training.evaluation.class_metrics import read_class_metrics
from rangeline.training.evaluation.evaluate import evaluate_model
from rangeline.training.export.calibration import calibrate_graph
from rangeline.training.trainer import fit_network, publish_network
from rangeline.training.trainer.batches import BatchSampler
from support.harness import run_cli_in_process

MINORITY_CLASS = "carrier"


@pytest.fixture(scope="module")
def imbalanced_data(sim_train):
    """Three chips of the minority class and 72 of each other class."""
    steps = (24 if example.label == MINORITY_CLASS else 1 for example in sim_train.examples)
    return sim_train.select_examples(
        [index for index, step in enumerate(steps) if index % step == 0]
    )


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("rlat", {"epochs": 16}), ("sarnet", {"epochs": 8, "front_end": {"rows": 48, "columns": 48}})],
)
def test_training_learns_a_minority_class(name, recipe, imbalanced_data, sim_test, empty_store):
    architecture = ARCHITECTURES[name].apply_recipe_overrides(recipe)
    model = publish_network(fit_network(architecture, imbalanced_data), "m", empty_store)
    results = evaluate_model(model, sim_test, lengths=[4]).results[4]
    recall = {
        label: np.mean([result.is_correct for result in results if result.true_label == label])
        for label in sim_test.classes
    }
    assert min(recall.values()) > 0.5
    metrics = read_class_metrics(model)
    minority = metrics[MINORITY_CLASS]
    assert (minority.chip_count, minority.validation_chip_count) == (3, 1)
    mean_recall = np.mean([class_metrics.recall["1"] for class_metrics in metrics.values()])
    assert model.manifest.provenance.validation_accuracy["1"] == pytest.approx(mean_recall)


@pytest.mark.parametrize("name", ["rlat", "rlat-paper", "sarnet"])
def test_an_epoch_has_equally_many_samples_of_each_class(name, imbalanced_data):
    batches = BatchSampler(ARCHITECTURES[name], imbalanced_data, imbalanced_data.classes)
    labels = np.concatenate(
        [batch.labels for batch in batches.sample_epoch(np.random.default_rng(0))]
    )
    assert np.ptp(np.bincount(labels)) <= 1


def test_epochs_are_scored_by_mean_recall(imbalanced_data):
    recipe = {"epochs": 2, "keep": "best", "mixed_precision": False}
    fitted = fit_network(ARCHITECTURES["rlat"].apply_recipe_overrides(recipe), imbalanced_data)
    validation_set = fitted.validation_set
    inputs = np.array(
        [
            validation_set.preprocessor.build_single_chip_input(chip)
            for chip in validation_set.preprocessed_chips
        ]
    )
    is_correct = (
        fitted.network(torch.from_numpy(inputs)).argmax(dim=1).numpy() == validation_set.labels
    )
    mean_recall = np.mean([is_correct[validation_set.labels == label].mean() for label in range(4)])
    assert fitted.validation_accuracy == pytest.approx(mean_recall)


def test_calibration_does_not_ignore_a_minority_class(sim_store, sim_test):
    """The minority class is a single chip with a very low in-distribution score."""
    model = sim_store.open_model("sarnet")
    member = model.manifest.members[0]
    majority = [example for example in sim_test.examples[::3] if example.label != MINORITY_CLASS]
    clutter = replace(majority[0].chip, pixels=np.tile(majority[0].chip.pixels[:16], (8, 1)))
    minority = replace(majority[0], label=MINORITY_CLASS, chip=clutter)
    validation_set = ValidationSet(
        replace(sim_test, examples=(minority, *majority)), sim_test.classes, member.preprocessor
    )
    graph = model.read_file(member.graph_file)
    calibration = calibrate_graph(graph, validation_set).calibration
    validation_set.weights = np.ones_like(validation_set.weights)
    unweighted = calibrate_graph(graph, validation_set).calibration
    assert calibration.threshold[0] < unweighted.threshold[0]
    assert calibration.temperature[0] != unweighted.temperature[0]


@given(st.lists(st.integers(50, 99), min_size=2, max_size=10))
def test_nearly_balanced_classes_are_not_resampled_or_weighted(class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    assert class_balance.get_oversampled_indices(labels).tolist() == list(range(len(labels)))
    assert not class_balance.get_class_margins(labels).any()
    assert set(class_balance.get_sample_weights(labels)) == {1}


@given(st.lists(st.integers(10, 3000), min_size=1, max_size=10))
def test_oversampling_is_bounded_and_a_prefix_includes_every_class(class_sizes):
    labels = np.repeat(np.arange(len(class_sizes) + 1), [2, *class_sizes])
    indices = class_balance.get_oversampled_indices(labels)
    assert set(indices) == set(range(len(labels)))
    assert len(indices) <= 2.5 * len(labels)
    order = class_balance.shuffle_interleaving_classes(labels, np.random.default_rng(0))
    assert sorted(order) == list(range(len(labels)))
    assert set(labels[order[: len(class_sizes) + 1]]) == set(labels)


def test_train_prints_the_recall_of_each_class(sim_few, tmp_path):
    command = "train", "rlat", "--data", sim_few.root, "--name", "m", "--epochs", 1
    metrics = json.loads(run_cli_in_process(tmp_path, *command, "--json").stdout)["class_metrics"]
    assert tuple(metrics) == sim_few.classes
    rows = [line.split() for line in run_cli_in_process(tmp_path, *command).stdout.splitlines()]
    for label, class_metrics in metrics.items():
        assert [
            label,
            "6",
            "1",
            *(f"{class_metrics['recall'][n]:.1%}" for n in ("1", "4", "16")),
        ] in rows
