"""The registry of experiments, and the specifications of the paper reproductions."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, Final

from msgspec.structs import replace

from rangeline.shared.errors import NotFoundError, suggest_choice
from rangeline.training.architectures import ARCHITECTURES, PAPER_ACCURACY, Architecture
from rangeline.training.experiments import published_results as published
from rangeline.training.experiments.datasets import (
    select_datasets_with_variants,
    select_sample_datasets,
)
from rangeline.training.experiments.default_models import DEFAULT_MODEL_EXPERIMENTS
from rangeline.training.experiments.specs import ExperimentSpec, RunSpec, TestSetName
from rangeline.training.recipes import Augmentation, Preprocessing, Recipe

_WANG_TEST_SETS: Final[tuple[TestSetName, ...]] = ("standard", "variants")
_RLAT: Final = ARCHITECTURES["rlat-paper"]
_HAND_TUNED_RECIPE: Final = Recipe(
    epochs=120,
    batch_size=4,
    learning_rate=3e-4,
    label_smoothing=0.0,
    schedule="warm_restarts",
    augmentation=Augmentation(),
    keep="best",
)
"""From Melzer et al.'s section 4.1."""


def _build_sequence_run(
    name: str, paper_accuracies: Sequence[float], overrides: Mapping[str, Any], **variables: int
) -> RunSpec:
    """Return a run of sequence model `name` with the RLAT paper's preprocessor and recipe.

    The model retains its default learning rate. `paper_accuracies` is empty, or has the published
    percentage for each of `_WANG_TEST_SETS`.
    """
    default = ARCHITECTURES[name]
    recipe = replace(_RLAT.recipe, learning_rate=default.recipe.learning_rate)
    architecture = dataclasses.replace(default, preprocessor=_RLAT.preprocessor, recipe=recipe)
    return RunSpec(
        series=name,
        variables=variables,
        architecture=architecture.apply_recipe_overrides(overrides),
        paper_accuracy=dict(zip(_WANG_TEST_SETS, paper_accuracies, strict=False)),
    )


def _generate_comparison_runs() -> Iterator[RunSpec]:
    """Yield a run for RLAT and for each baseline of Wang et al.'s Tables 2 to 4."""
    for name, accuracies in published.ACCURACY_BY_ARCHITECTURE.items():
        run = _build_sequence_run(name, accuracies, {})
        yield dataclasses.replace(run, paper_macs=1e6 * published.MEGA_MACS[name])


def _generate_variable_runs(
    accuracy_table: Mapping[str, tuple[Sequence[float], Sequence[float]]],
    variable: str,
    values: Sequence[int],
    build_overrides: Callable[[int], Mapping[str, Any]],
) -> Iterator[RunSpec]:
    """Yield a run for each architecture in `accuracy_table` at each of the `values` of `variable`.

    `build_overrides` converts a value to recipe overrides.
    """
    for name, (standard, variants) in accuracy_table.items():
        for value, *accuracies in zip(values, standard, variants, strict=True):
            yield _build_sequence_run(name, accuracies, build_overrides(value), **{variable: value})


def _generate_position_encoding_runs() -> Iterator[RunSpec]:
    for encoding, accuracies in published.ACCURACY_BY_POSITION_ENCODING.items():
        run = _build_sequence_run(_RLAT.name, accuracies, {"network": {"position": encoding}})
        yield dataclasses.replace(run, series=encoding)


def _generate_size_sweep_runs() -> Iterator[RunSpec]:
    """Yield an RLAT run for each embedding width E, block count M and depth L of the grid."""
    for width, block_count, depth in product((64, 128, 256, 512), range(1, 9), (2, 4, 6, 8, 10)):
        is_published = (width, block_count, depth) == (128, 2, 6)
        accuracies = published.ACCURACY_BY_ARCHITECTURE[_RLAT.name] if is_published else ()
        overrides = {"network": {"embedding": width, "blocks": block_count, "depth": depth}}
        yield _build_sequence_run(
            _RLAT.name, accuracies, overrides, E=width, M=block_count, L=depth
        )


def _generate_image_runs(dataset_name: str, preprocessing: Preprocessing) -> Iterator[RunSpec]:
    """Yield a run for each network that Melzer et al.'s Table 3 lists for `dataset_name`."""
    for name, (hand_tuned_accuracy, searched_accuracy) in PAPER_ACCURACY[dataset_name].items():
        yield RunSpec(
            series=name,
            architecture=_apply_melzer_settings(ARCHITECTURES[name], preprocessing),
            paper_accuracy={"standard": hand_tuned_accuracy},
            paper_searched_accuracy=searched_accuracy,
        )


def _apply_melzer_settings(
    architecture: Architecture, preprocessing: Preprocessing
) -> Architecture:
    """Return `architecture` with Melzer et al.'s hand-tuned recipe and 128×128 input.

    `efficientnet-has` retains its input size, which is a result of their architecture search.
    """
    preprocessor = architecture.preprocessor
    if architecture.name != "efficientnet-has":
        preprocessor = replace(preprocessor, rows=128, columns=128)
    recipe = replace(_HAND_TUNED_RECIPE, preprocessing=preprocessing)
    return dataclasses.replace(architecture, preprocessor=preprocessor, recipe=recipe)


_WANG_METHOD_NOTES: Final = (
    "Sequences span up to 230° of aspect, unlike any live track; `rangeline evaluate` gives the "
    "accuracy on a stream.",
    "The paper specifies neither its optimiser and epochs nor its baselines' layers, so Rangeline "
    "chooses them. A fraction of the training chips is held out for validation.",
)
_MELZER_METHOD_NOTES: Final = (
    "The paper selected its recipes and epochs on the test set. Rangeline uses its most common "
    "hand-tuned recipe for every network, and selects the epoch on held-out training chips.",
    "Chips are cropped, never rescaled, and some of the paper's networks differ from the standard "
    "networks of the same name.",
)
_create_wang_spec = partial(
    ExperimentSpec,
    method_notes=_WANG_METHOD_NOTES,
    select_datasets=select_datasets_with_variants,
    optional_inputs=("variants",),
)

_REPRODUCTIONS: Final = (
    _create_wang_spec(
        name="comparison",
        title="RLAT and seven baselines",
        source="Wang et al., Tables 2 to 4",
        runs=tuple(_generate_comparison_runs()),
    ),
    _create_wang_spec(
        name="lengths",
        title="Sequence lengths",
        source="Wang et al., Table 5",
        runs=tuple(
            _generate_variable_runs(
                published.ACCURACY_BY_LENGTH,
                "length",
                published.SEQUENCE_LENGTHS,
                lambda length: {"front_end": {"sequence_length": length}},
            )
        ),
    ),
    _create_wang_spec(
        name="fractions",
        title="Fractions of the training sequences",
        source="Wang et al., Table 6",
        runs=tuple(
            _generate_variable_runs(
                published.ACCURACY_BY_PERCENTAGE,
                "percent",
                published.TRAINING_PERCENTAGES,
                lambda percent: {"training_share": percent / 100},
            )
        ),
    ),
    _create_wang_spec(
        name="positions",
        title="RLAT's position encodings",
        source="Wang et al., Table 7",
        runs=tuple(_generate_position_encoding_runs()),
    ),
    _create_wang_spec(
        name="sweep",
        title="RLAT's width E, blocks M and depth L",
        source="Wang et al., Figure 13",
        runs=tuple(_generate_size_sweep_runs()),
        method_notes=(
            *_WANG_METHOD_NOTES,
            "The paper reports accuracy only for its best configuration.",
        ),
    ),
    ExperimentSpec(
        name="cnns",
        title="Image networks on MSTAR",
        source="Melzer et al., Table 3",
        runs=tuple(_generate_image_runs("MSTAR", "none")),
        method_notes=_MELZER_METHOD_NOTES,
    ),
    ExperimentSpec(
        name="sample",
        title="Image networks, from synthetic to measured chips",
        source="Melzer et al., Table 3",
        runs=tuple(_generate_image_runs("SAMPLE", "gaussian_noise")),
        method_notes=_MELZER_METHOD_NOTES,
        dataset_name="SAMPLE",
        select_datasets=select_sample_datasets,
    ),
)
EXPERIMENTS: Final[Mapping[str, ExperimentSpec]] = {
    spec.name: spec for spec in (*_REPRODUCTIONS, *DEFAULT_MODEL_EXPERIMENTS)
}


def find_experiment(name: str) -> ExperimentSpec:
    if name not in EXPERIMENTS:
        raise NotFoundError(
            f"there is no experiment named {name!r}. {suggest_choice(name, EXPERIMENTS)}"
        )
    return EXPERIMENTS[name]
