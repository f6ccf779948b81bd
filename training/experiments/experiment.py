"""An experiment bound to its datasets, and the caveats on comparing its results with the paper."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final

from rangeline.shared.errors import InvalidInputError
from rangeline.training.architectures import Architecture
from rangeline.training.data import Dataset, normalize_class_name
from rangeline.training.experiments.datasets import InputDatasets
from rangeline.training.experiments.paper_datasets import subsample_vehicles
from rangeline.training.experiments.specs import ExperimentSpec, OptionalInput, RunSpec, TestSetName
from rangeline.training.requests import TrackProtocol

_PAPER_CLASS_COUNT: Final = 10
_MSTAR_TRAINING_CHIP_COUNT: Final = 2747
_UNUSED_INPUT_MESSAGES: Final[Mapping[OptionalInput, str]] = {
    "other_tests": "has one test set. Specify one test directory.",
    "variants": "uses no variant vehicles. Omit `variants`.",
    "unknown": "uses no directory of unknown vehicles. Omit `unknown`.",
    "original": "uses no test set of the original conditions. Omit `original`.",
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Experiment:
    spec: ExperimentSpec
    training_set: Dataset
    test_sets: Mapping[TestSetName, Dataset]
    adaptation_set: Dataset | None = None
    overrides: Mapping[str, Any]
    """Recipe overrides that apply to every run."""
    chips_per_vehicle: int | None = None
    """The limit to which the datasets were subsampled, if any."""
    step_count: int | None = None
    """The training steps of `adapt` and `finetune`, if not their defaults."""

    @property
    def protocol(self) -> TrackProtocol:
        """The track protocol with which a reproduction evaluates its runs."""
        if not self._uses_sequence_models:
            return "stream"
        return "blocks" if all(data.has_azimuth for data in self.test_sets.values()) else "sets"

    def resolve_architecture(self, run: RunSpec) -> Architecture:
        """Return `run.architecture`, adapted to the training set, with `overrides` applied."""
        architecture, preprocessor = run.architecture, run.architecture.preprocessor
        if preprocessor.input_kind == "sequence" and not self.training_set.has_azimuth:
            # A `stream` epoch has one track per chip instead of one per look, so scale the epochs
            # to preserve the number of optimizer steps.
            epochs = architecture.recipe.epochs * preprocessor.looks
            architecture = architecture.apply_recipe_overrides(
                {"sequences": "stream", "epochs": epochs}
            )
        return architecture.apply_recipe_overrides(self.overrides)

    def list_caveats(self) -> list[str]:
        """Return the reasons why the results are not comparable with the paper's, if any."""
        if not self.spec.is_reproduction:
            return []
        return [*self._iterate_data_caveats(), *self._iterate_method_caveats()]

    @property
    def _uses_sequence_models(self) -> bool:
        return self.spec.runs[0].architecture.input_kind == "sequence"

    def _iterate_data_caveats(self) -> Iterator[str]:
        """Yield a sentence for each difference between these datasets and the paper's."""
        training, test = self.training_set, self.test_sets["standard"]
        class_count, chip_count = len(training.classes), len(training.examples)
        dataset_name = self.spec.dataset_name
        if class_count != _PAPER_CLASS_COUNT:
            yield f"{class_count} classes, where the paper has {_PAPER_CLASS_COUNT}."
        if len(test.classes) < class_count:
            yield f"The test set covers only {len(test.classes)} of the {class_count} classes."
        if self.chips_per_vehicle:
            yield f"At most {self.chips_per_vehicle} chips of each vehicle were used."
        elif dataset_name == "MSTAR" and abs(chip_count / _MSTAR_TRAINING_CHIP_COUNT - 1) > 0.05:
            yield f"{chip_count:,} training chips, where MSTAR has {_MSTAR_TRAINING_CHIP_COUNT:,}."
        if training.synthetic and dataset_name != "SAMPLE":
            yield "The training chips are synthetic, where the paper's are measured."
        if not training.synthetic and dataset_name == "SAMPLE":
            yield "The training chips are measured, where the paper's are synthetic."
        if test.synthetic:
            yield "The test chips are synthetic, where the paper's are measured."
        fingerprints = {example.fingerprint for example in training.examples}
        if overlap_count := sum(example.fingerprint in fingerprints for example in test.examples):
            yield f"{overlap_count:,} test chips are also training chips."

    def _iterate_method_caveats(self) -> Iterator[str]:
        """Yield a sentence for each deviation from the paper's protocol, inputs or recipe."""
        if self._uses_sequence_models:
            if self.protocol != "blocks" or not self.training_set.has_azimuth:
                yield "The files record no azimuth, so the paper's azimuth blocks cannot be formed."
            if any(example.chip.kind == "magnitude" for example in self.training_set.examples):
                yield "The chips have no phase, so each gives one profile instead of ten."
        if epochs := self.overrides.get("epochs"):
            default = replace(self, overrides={}).resolve_architecture(self.spec.runs[0])
            if epochs < default.recipe.epochs:
                yield f"Training stopped after {epochs} of {default.recipe.epochs} epochs."
        if overridden_fields := sorted(self.overrides.keys() - {"epochs", "seed"}):
            yield f"The recipe was changed: {', '.join(overridden_fields)}."


def prepare_experiment(
    spec: ExperimentSpec,
    inputs: InputDatasets,
    *,
    overrides: Mapping[str, Any],
    chips_per_vehicle: int | None = None,
    step_count: int | None = None,
) -> Experiment:
    """Bind `spec` to its subsets of `inputs`, and validate every run before training."""
    for name, message in _UNUSED_INPUT_MESSAGES.items():
        if getattr(inputs, name) and name not in spec.optional_inputs:
            raise InvalidInputError(f"experiment {spec.name!r} {message}")
    if not spec.is_reproduction and "seed" in overrides:
        raise InvalidInputError(
            f"experiment {spec.name!r} sets the seed of each run. Remove `seed` from the recipe."
        )
    test = inputs.test
    for data in filter(None, (test, *inputs.other_tests, inputs.original)):
        data.get_class_indices(inputs.training.classes)  # Raises for a class that training lacks.
    test_classes = set(map(normalize_class_name, test.classes))
    for run in spec.runs:
        run.architecture.apply_recipe_overrides(overrides)
        if missing_classes := set(map(normalize_class_name, run.held_out_classes)) - test_classes:
            raise InvalidInputError(
                f"run {run.name} holds out the class {min(missing_classes)!r}, which is not in "
                f"{test.root}. Provide MSTAR's ten classes, or select other runs with `only`."
            )

    selected = spec.select_datasets(inputs)
    subsample = partial(subsample_vehicles, chips_per_vehicle=chips_per_vehicle)
    return Experiment(
        spec=spec,
        training_set=subsample(selected.training_set),
        test_sets={name: subsample(data) for name, data in selected.test_sets.items()},
        adaptation_set=selected.adaptation_set and subsample(selected.adaptation_set),
        overrides=overrides,
        chips_per_vehicle=chips_per_vehicle,
        step_count=step_count,
    )
