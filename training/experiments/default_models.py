"""Experiments that measure `rlat` and `sarnet` with their default recipes."""

from dataclasses import replace
from typing import Final

from rangeline.training.architectures import ARCHITECTURES, Architecture
from rangeline.training.experiments import datasets, measurements
from rangeline.training.experiments.specs import ExperimentSpec, RunSpec

_SEEDS: Final = (0, 1, 2)
_HELD_OUT_CLASS_PAIRS: Final = (
    ("2S1", "ZIL131"),
    ("BRDM2", "ZSU234"),
    ("D7", "T62"),
    ("BMP2", "BTR60"),
    ("BTR70", "T72"),
)
_SOURCE: Final = "Rangeline's default recipes"
_COLUMNS_NOTE: Final = "Columns are track lengths in chips; under `blocks`, one chip per block."
_ACCURACY_NOTE: Final = "Accuracy is that of the most probable class, including rejected tracks."
_OUTCOME_NOTES: Final = (
    _COLUMNS_NOTE,
    _ACCURACY_NOTE,
    "A track that is labelled neither correctly nor wrongly is rejected.",
)
_ANOMALY_NOTES: Final = (
    "A second vehicle, of another class, is 24 pixels off centre; its label counts as wrong.",
    "A bright reflector is a point within 24 pixels of the centre, 20 dB above the chip's peak.",
)
_VARIANTS_NOTE: Final = (
    "The `variants` rows cover only the variant vehicles, without the standard test set."
)
_AUROC_NOTE: Final = "AUROC ranks known against unknown tracks by the in-distribution score."


def _get_seeded_architecture(name: str, seed: int) -> Architecture:
    return ARCHITECTURES[name].apply_recipe_overrides({"seed": seed})


def _build_seeded_runs(name: str, *other_member_names: str) -> list[RunSpec]:
    """Return one run per seed of architecture `name`, in an ensemble with `other_member_names`."""
    return [
        RunSpec(
            series="+".join([name, *other_member_names]),
            variables={"seed": seed},
            architecture=_get_seeded_architecture(name, seed),
            other_members=tuple(
                _get_seeded_architecture(member_name, seed) for member_name in other_member_names
            ),
        )
        for seed in _SEEDS
    ]


_SINGLE_MODEL_RUNS: Final = (*_build_seeded_runs("rlat"), *_build_seeded_runs("sarnet"))
_THREE_SARNETS_RUN: Final = RunSpec(
    series="three-sarnets",
    architecture=_get_seeded_architecture("sarnet", _SEEDS[0]),
    other_members=tuple(_get_seeded_architecture("sarnet", seed) for seed in _SEEDS[1:]),
)
_HELD_OUT_RUNS: Final = tuple(
    replace(run, series=f"{name}/{'+'.join(classes)}", held_out_classes=classes)
    for name in ("sarnet", "rlat")
    for classes in _HELD_OUT_CLASS_PAIRS
    for run in _build_seeded_runs(name)
)
_NEW_CLASS_RUNS: Final = tuple(
    replace(
        run,
        series=f"{name}/{'+'.join(classes)}/add-{label}",
        held_out_classes=classes,
        added_class=label,
    )
    for name in ("sarnet", "rlat")
    for classes in _HELD_OUT_CLASS_PAIRS
    for label in classes
    for run in _build_seeded_runs(name)
)

DEFAULT_MODEL_EXPERIMENTS: Final = (
    ExperimentSpec(
        name="accuracy",
        title="Accuracy of the default models and their ensembles",
        source=_SOURCE,
        runs=(*_SINGLE_MODEL_RUNS, *_build_seeded_runs("rlat", "sarnet"), _THREE_SARNETS_RUN),
        measure=measurements.measure_accuracy,
        method_notes=(
            _COLUMNS_NOTE,
            _ACCURACY_NOTE,
            _VARIANTS_NOTE,
        ),
        select_datasets=datasets.select_datasets_with_variants,
        optional_inputs=("variants",),
    ),
    ExperimentSpec(
        name="robustness",
        title="Robustness to noise, centring errors, frame loss, missing targets and anomalies",
        source=_SOURCE,
        runs=_SINGLE_MODEL_RUNS,
        measure=measurements.measure_robustness,
        method_notes=(
            _COLUMNS_NOTE,
            _ACCURACY_NOTE,
            "Noise is white, and its power is relative to the chip's clutter power.",
            "Each chip is shifted off centre in an independent random direction.",
            "The mask is a disc 48 pixels across, filled with clutter from the chip's corners.",
            *_ANOMALY_NOTES,
        ),
    ),
    ExperimentSpec(
        name="unknowns",
        title="Out-of-distribution detection of classes held out of training",
        source=_SOURCE,
        runs=_HELD_OUT_RUNS,
        measure=measurements.measure_ood_detection,
        method_notes=(*_OUTCOME_NOTES, _AUROC_NOTE),
    ),
    ExperimentSpec(
        name="rejection",
        title="Labels of variants, unknown vehicles and anomalous chips",
        source=_SOURCE,
        runs=_SINGLE_MODEL_RUNS,
        measure=measurements.measure_rejection,
        method_notes=(*_OUTCOME_NOTES, _VARIANTS_NOTE, _AUROC_NOTE, *_ANOMALY_NOTES),
        select_datasets=datasets.select_rejection_datasets,
        optional_inputs=("variants", "unknown"),
    ),
    ExperimentSpec(
        name="variants",
        title="Configuration and version variants",
        source=_SOURCE,
        runs=_SINGLE_MODEL_RUNS,
        measure=measurements.measure_test_sets,
        method_notes=(*_OUTCOME_NOTES, "Rows are named after the test directories."),
        select_datasets=datasets.select_named_test_sets,
        optional_inputs=("other_tests",),
    ),
    ExperimentSpec(
        name="depression",
        title="From 17° to 30° depression, before and after adaptation",
        source=_SOURCE,
        runs=_SINGLE_MODEL_RUNS,
        measure=measurements.measure_adaptation,
        method_notes=(
            *_OUTCOME_NOTES,
            "`adapt` gets every other 30° azimuth sector without labels, and is scored on the "
            "other sectors. Without azimuth, a sector is a twelfth of a class's files, "
            "in name order.",
            "A track continues across the gaps between sectors.",
        ),
        select_datasets=datasets.select_depression_datasets,
        optional_inputs=("original",),
    ),
    ExperimentSpec(
        name="synthetic",
        title="From synthetic to measured SAMPLE chips, before and after adaptation",
        source=_SOURCE,
        runs=_SINGLE_MODEL_RUNS,
        measure=measurements.measure_adaptation,
        method_notes=(
            *_OUTCOME_NOTES,
            "`adapt` gets the measured chips at 14° to 16° without labels.",
            "`all` is not blind: it includes those chips, on which recipes may also be chosen.",
        ),
        dataset_name="SAMPLE",
        select_datasets=datasets.select_sample_adaptation_datasets,
    ),
    ExperimentSpec(
        name="new-class",
        title="A held-out class, added by fine-tuning",
        source=_SOURCE,
        runs=_NEW_CLASS_RUNS,
        measure=measurements.measure_new_class,
        method_notes=(
            *_OUTCOME_NOTES,
            f"`finetune` gets {measurements.NEW_CLASS_CHIP_COUNT} training chips of the class, "
            "evenly spaced in azimuth, or without azimuth in file-name order.",
            "`other classes` are those that the model was trained on.",
        ),
    ),
    ExperimentSpec(
        name="adapt-unknowns",
        title="Adaptation on chips that include unknown vehicles",
        source=_SOURCE,
        runs=_HELD_OUT_RUNS,
        measure=measurements.measure_adaptation_with_unknowns,
        method_notes=(
            *_OUTCOME_NOTES,
            _AUROC_NOTE,
            "`adapt` gets the training chips of all classes, including the held-out ones, without "
            "labels. It treats them all as new, although the model was trained on the known ones.",
        ),
    ),
)
