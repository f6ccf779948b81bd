"""Metrics of the default-model experiments. The row names are keys of the JSON output."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Final

import numpy as np

from rangeline.shared.models import StoredModel
from rangeline.training.data import Dataset
from rangeline.training.evaluation.evaluate import evaluate_model
from rangeline.training.evaluation.results import Evaluation, compute_auroc
from rangeline.training.experiments.conditions import (
    ANOMALOUS_CONDITIONS,
    DEGRADED_CONDITIONS,
    NO_TARGET_CONDITIONS,
    Condition,
)
from rangeline.training.experiments.datasets import ALL_SECTORS, exclude_classes, select_classes
from rangeline.training.experiments.paper_datasets import subsample_vehicles
from rangeline.training.experiments.specs import MetricRow, RunContext
from rangeline.training.requests import TrackProtocol

NEW_CLASS_CHIP_COUNT: Final = 10
_TRACK_LENGTH_SUBSET: Final = (1, 4, 16)


def measure_accuracy(context: RunContext) -> Iterator[MetricRow]:
    """Yield accuracy, coverage and calibration error on the standard and the variant vehicles."""
    for name, data in _separate_variants(context.test_sets).items():
        evaluation = evaluate_model(context.model, data)
        yield f"{name}, stream", evaluation.accuracy
        yield f"{name}, labelled", evaluation.coverage
        yield from _list_label_rows(name, evaluation)
        yield f"{name}, calibration error", evaluation.calibration_error
        protocol: TrackProtocol = "blocks" if data.has_azimuth else "sets"
        yield f"{name}, {protocol}", evaluate_model(context.model, data, protocol).accuracy


def measure_robustness(context: RunContext) -> Iterator[MetricRow]:
    """Yield the accuracy on the `standard` test set under each condition.

    For a no-target condition, also yield the coverage: the fraction of tracks not rejected.
    """
    for name, condition in {**DEGRADED_CONDITIONS, **NO_TARGET_CONDITIONS}.items():
        evaluation = _evaluate_condition(context, condition)
        yield name, evaluation.accuracy
        if name in NO_TARGET_CONDITIONS:
            yield f"{name}, labelled", evaluation.coverage
    yield from _measure_anomalies(context)


def measure_rejection(context: RunContext) -> Iterator[MetricRow]:
    """Yield the outcomes for the standard, variant and unknown vehicles, and anomalous chips."""
    unknown_set = context.test_sets.get("unknown")
    unknown = unknown_set and _evaluate_dataset(context.model, unknown_set)
    for name, data in _separate_variants(context.test_sets).items():
        evaluation = _evaluate_dataset(context.model, data)
        yield from _list_outcome_rows(name, evaluation)
        if unknown:
            yield f"{name}, AUROC", compute_auroc(evaluation.results, unknown.results)
    if unknown:
        yield "unknown, labelled", unknown.unknown_labelled
    yield from _measure_anomalies(context)


def measure_ood_detection(context: RunContext) -> Iterator[MetricRow]:
    """Yield the AUROC of out-of-distribution detection, and the outcomes of both groups.

    The unknown vehicles are the test chips of the classes that the model was not trained on.
    """
    return _measure_open_set(context.model, context.test_sets["standard"])


def measure_test_sets(context: RunContext) -> Iterator[MetricRow]:
    """Yield the outcomes on each test set."""
    for name, data in context.test_sets.items():
        yield from _list_outcome_rows(name, _evaluate_dataset(context.model, data))


def measure_adaptation(context: RunContext) -> Iterator[MetricRow]:
    """Yield the outcomes on each test set, before and after `adapt` on the adaptation set."""
    assert context.adaptation_set
    adapted_model = context.adapt_model(context.adaptation_set)
    for name, data in context.test_sets.items():
        yield from _list_outcome_rows(name, _evaluate_dataset(context.model, data))
        if name != ALL_SECTORS:
            yield from _list_outcome_rows(
                f"adapted, {name}", _evaluate_dataset(adapted_model, data)
            )


def measure_adaptation_with_unknowns(context: RunContext) -> Iterator[MetricRow]:
    """Yield the open-set metrics before and after `adapt` on the training chips of all classes."""
    test_set = context.test_sets["standard"]
    yield from _measure_open_set(context.model, test_set)
    # `adapt` skips the model's training chips by fingerprint, which would leave only unknown ones.
    examples = tuple(
        replace(example, source_fingerprint=example.fingerprint[::-1])
        for example in context.training_set.examples
    )
    adapted_model = context.adapt_model(replace(context.training_set, examples=examples))
    for name, values in _measure_open_set(adapted_model, test_set):
        yield f"adapted, {name}", values


def measure_new_class(context: RunContext) -> Iterator[MetricRow]:
    """Yield the outcomes of the run's `added_class` and of the others, around `finetune`."""
    run, test_set = context.run, context.test_sets["standard"]
    assert run.added_class
    class_chips = select_classes(context.training_set, run.added_class)
    first_vehicle = class_chips.select_examples(class_chips.group_by_vehicle()[0])
    model = context.finetune_model(subsample_vehicles(first_vehicle, NEW_CLASS_CHIP_COUNT))
    other_classes = exclude_classes(test_set, *run.held_out_classes)
    yield from _list_outcome_rows("other classes", _evaluate_dataset(context.model, other_classes))
    yield from _list_outcome_rows(
        "finetuned, other classes", _evaluate_dataset(model, other_classes)
    )
    new_class = select_classes(test_set, run.added_class)
    yield from _list_outcome_rows("finetuned, new class", _evaluate_dataset(model, new_class))


def _measure_open_set(model: StoredModel, data: Dataset) -> Iterator[MetricRow]:
    evaluation = _evaluate_dataset(model, data)
    yield "AUROC", evaluation.auroc
    yield from _list_outcome_rows("known", evaluation)
    yield "known, labelled", evaluation.coverage
    yield "unknown, labelled", evaluation.unknown_labelled


def _measure_anomalies(context: RunContext) -> Iterator[MetricRow]:
    """Yield the outcomes under each anomalous condition. These apply only to images."""
    if all(example.chip.kind != "profiles" for example in context.test_sets["standard"].examples):
        for name, condition in ANOMALOUS_CONDITIONS.items():
            yield from _list_outcome_rows(name, _evaluate_condition(context, condition))


def _separate_variants(test_sets: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """Return the standard set as `test`, and any `variants` without the standard set's chips."""
    datasets = {"test": test_sets["standard"]}
    if combined := test_sets.get("variants"):
        standard_examples = set(test_sets["standard"].examples)
        variants = (example for example in combined.examples if example not in standard_examples)
        datasets["variants"] = replace(combined, examples=tuple(variants))
    return datasets


def _evaluate_condition(context: RunContext, apply_condition: Condition) -> Evaluation:
    data = apply_condition(context.test_sets["standard"], np.random.default_rng(0))
    return _evaluate_dataset(context.model, data)


def _evaluate_dataset(model: StoredModel, data: Dataset) -> Evaluation:
    return evaluate_model(model, data, lengths=_TRACK_LENGTH_SUBSET)


def _list_outcome_rows(name: str, evaluation: Evaluation) -> list[MetricRow]:
    return [(f"{name}, accuracy", evaluation.accuracy), *_list_label_rows(name, evaluation)]


def _list_label_rows(name: str, evaluation: Evaluation) -> list[MetricRow]:
    return [
        (f"{name}, labelled correctly", evaluation.labelled_correctly),
        (f"{name}, labelled wrongly", evaluation.labelled_wrongly),
    ]
