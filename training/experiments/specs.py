"""Declarative specifications of an experiment and its runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Literal

from rangeline.shared.errors import NotFoundError, suggest_choice
from rangeline.shared.models import StoredModel
from rangeline.training.architectures import Architecture
from rangeline.training.data import Dataset
from rangeline.training.experiments.datasets import (
    InputDatasets,
    SelectedDatasets,
    select_standard_datasets,
)

type TestSetName = str
"""A reproduction has `standard`, and `variants`: that plus other vehicles of the same classes."""
type OptionalInput = Literal["other_tests", "variants", "unknown", "original"]
"""A field of `InputDatasets`."""
type MetricRow = tuple[str, dict[int, float]]
"""A metric's name, and its value in [0, 1] for each track length."""


@dataclass(frozen=True, kw_only=True, slots=True)
class RunSpec:
    """One network or ensemble to train and evaluate."""

    series: str
    variables: Mapping[str, int] = field(default_factory=dict)
    """The values of the independent variables, which differ between the runs of a series."""
    architecture: Architecture
    """The network, with the experiment's preprocessor and recipe."""
    other_members: tuple[Architecture, ...] = ()
    """Networks that are also trained, and combined with `architecture` into an ensemble."""
    held_out_classes: tuple[str, ...] = ()
    """Classes excluded from training, to serve as out-of-distribution samples."""
    added_class: str | None = None
    """One of `held_out_classes`, which `finetune` adds."""
    paper_accuracy: Mapping[TestSetName, float | None] = field(default_factory=dict)
    """The published accuracy in percent."""
    paper_searched_accuracy: float | None = None
    """The published accuracy in percent after the paper's hyperparameter search."""
    paper_macs: float | None = None

    @property
    def name(self) -> str:
        """The series and the variables, such as `lstm/length=4`."""
        return "/".join([self.series, *(f"{key}={value}" for key, value in self.variables.items())])

    def match_pattern(self, pattern: str) -> bool:
        """Return whether every `/`-separated glob in `pattern` matches a component of `name`.

        Case and the order of components are ignored.
        """
        components = self.name.lower().split("/")
        globs = pattern.lower().split("/")
        return all(any(fnmatchcase(component, glob) for component in components) for glob in globs)


@dataclass(frozen=True, kw_only=True, slots=True)
class RunContext:
    """The trained model of a run, and what an experiment needs to measure it."""

    run: RunSpec
    model: StoredModel
    training_set: Dataset
    """Includes the run's `held_out_classes`."""
    test_sets: Mapping[TestSetName, Dataset]
    adaptation_set: Dataset | None
    adapt_model: Callable[[Dataset], StoredModel]
    """Returns `model` after `adapt` on the chips, whose labels it withholds."""
    finetune_model: Callable[[Dataset], StoredModel]
    """Returns `model` after `finetune` on the chips."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ExperimentSpec:
    name: str
    title: str
    source: str
    runs: tuple[RunSpec, ...]
    method_notes: tuple[str, ...]
    """Sentences for the report: the method, or its deviations from the paper on any dataset."""
    measure: Callable[[RunContext], Iterable[MetricRow]] | None = None
    """Computes the metrics. None for a reproduction, which reports one accuracy per test set."""
    dataset_name: Literal["MSTAR", "SAMPLE"] = "MSTAR"
    select_datasets: Callable[[InputDatasets], SelectedDatasets] = select_standard_datasets
    optional_inputs: tuple[OptionalInput, ...] = ()

    @property
    def is_reproduction(self) -> bool:
        """Whether the experiment reproduces a paper, as opposed to measuring the default models."""
        return self.measure is None

    def filter_runs(self, patterns: Sequence[str]) -> ExperimentSpec:
        """Return a copy with the runs that match any of `patterns`, or all runs if it is empty."""
        for pattern in patterns:
            if not any(run.match_pattern(pattern) for run in self.runs):
                components = dict.fromkeys(
                    component for run in self.runs for component in run.name.split("/")
                )
                raise NotFoundError(
                    f"no run of experiment {self.name!r} matches {pattern!r}. Run names have the "
                    f"form {self.runs[0].name!r}. {suggest_choice(pattern, components)}"
                )
        matching_runs = [run for run in self.runs if any(map(run.match_pattern, patterns))]
        return replace(self, runs=tuple(matching_runs or self.runs))
