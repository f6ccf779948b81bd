"""Requests to train, derive, evaluate and search, as records that can be serialized into a queue.

The CLI imports this module at startup, so importing it must not load NumPy.
"""

import math
import os
from collections.abc import Callable
from typing import Annotated, Any, Final, Literal

import msgspec
from msgspec import Meta, field

from rangeline.shared.errors import InvalidInputError, NotFoundError
from rangeline.shared.read_options import DEFAULT_READING, Reading
from rangeline.shared.schema import Record, to_record
from rangeline.training.selection import SELECT_ALL, Selection


class TrainingRequest(Record, frozen=True, kw_only=True):
    architecture: str
    data: str
    """The directory of labelled chips."""
    name: str
    """The model's name in the store."""
    recipe: dict[str, Any] = field(default_factory=dict)
    """Overrides of the architecture's default recipe."""
    reading: Reading = DEFAULT_READING
    selection: Selection = SELECT_ALL


TrackProtocol = Literal["stream", "blocks", "sets"]
"""How an evaluation groups chips into tracks. Typer cannot read a `type` statement's alias."""


class EvaluationRequest(Record, frozen=True, kw_only=True):
    model: str
    data: str
    protocol: TrackProtocol = "stream"
    report: bool = False
    """Whether to also render an HTML report."""
    reading: Reading = DEFAULT_READING
    selection: Selection = SELECT_ALL
    other_models: tuple[str, ...] = ()
    """Models to compare with `model` on the same chips."""
    threshold: float | None = None
    """The lowest in-distribution score that gets a label. None is the model's threshold, zero."""
    csv: bool = False
    """Whether to also write each chip's result as CSV."""

    def __post_init__(self) -> None:
        if self.threshold is not None and not math.isfinite(self.threshold):  # JSON has no infinity
            raise InvalidInputError(f"`threshold` must be a finite number, not {self.threshold}.")


CostMetric = Literal["latency", "energy", "size"]
_PositiveLimit = Annotated[float, Meta(gt=0, le=1e12)]


class Budget(Record, frozen=True, kw_only=True, omit_defaults=True):
    """Upper limits on the estimated cost of one inference."""

    latency_ms: _PositiveLimit | None = None
    energy_mj: _PositiveLimit | None = None
    size_mb: _PositiveLimit | None = None


class SearchRequest(TrainingRequest, frozen=True, kw_only=True):
    """A hyperparameter search.

    `recipe` defines the first trial, and fixes every parameter that is not searched.
    """

    trials: Annotated[int, Meta(ge=1, le=100_000)] = 40
    """The total trial count of the study, including trials of earlier runs."""
    search_architecture: bool = False
    space: dict[str, Any] = field(default_factory=dict)
    """For each parameter: a fixed value, a list of choices, or a table of `low` and `high`."""
    accelerator: dict[str, Any] = field(default_factory=dict)
    """The accelerator's parameters, such as {"base": "eyeriss"} for a preset."""
    budget: Budget = Budget()
    front: CostMetric | None = None
    """Optimize the Pareto front of accuracy against this metric, instead of accuracy alone."""
    prune: bool = True
    workers: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    """The maximum number of concurrent workers of a queued search. None uses all idle workers."""
    store_trial: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    """The number of the trial to store instead of the best trial."""


class _DerivationRequest(Record, frozen=True, kw_only=True):
    """A request for a new version whose parent is the stored `model`."""

    model: str
    data: str
    """The directory of new chips."""
    name: str = ""
    """The new version's name in the store. Defaults to the name of `model`."""
    reading: Reading = DEFAULT_READING
    selection: Selection = SELECT_ALL

    def get_model_name(self) -> str:
        """Return the name under which the new version is stored."""
        from rangeline.shared.models import ModelRef

        return self.name or ModelRef.parse(self.model).name


class CalibrationRequest(_DerivationRequest, frozen=True, kw_only=True):
    """Refits the temperatures and thresholds to labelled chips."""

    false_rejection_rate: float | None = None
    """The fraction of these chips that gets no label. Defaults to 0.05."""

    def __post_init__(self) -> None:
        if (rate := self.false_rejection_rate) is not None and not 1e-6 <= rate < 0.5:
            raise InvalidInputError(
                f"`false_rejection_rate` must be at least 0.000001 and below 0.5, not {rate:g}. "
                "Specify a fraction, such as 0.05 for 5%."
            )


DEFAULT_STEP_COUNT: Final = 750


class _RetrainingRequest(_DerivationRequest, frozen=True, kw_only=True):
    steps: Annotated[int, Meta(ge=1, le=10_000_000)] = DEFAULT_STEP_COUNT
    """The number of training steps for each member, rounded to whole epochs."""
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0


class FinetuningRequest(_RetrainingRequest, frozen=True, kw_only=True):
    """Learns from labelled chips of known or new classes."""


class AdaptationRequest(_RetrainingRequest, frozen=True, kw_only=True):
    """Learns from unlabelled chips."""


DerivationRequest = CalibrationRequest | FinetuningRequest | AdaptationRequest
"""Not a `type` alias, which `isinstance` rejects."""

type Request = TrainingRequest | EvaluationRequest | SearchRequest | DerivationRequest


class Progress(Record, frozen=True, kw_only=True):
    """Reported at the start of a stage, after each epoch, and about once a second in between."""

    stage: str
    """`loading`, `training`, `calibrating`, `refitting` or `exporting`, in that order.

    A search reports `searching` instead of `training`, and its steps are trials. An evaluation
    reports `loading` and `scoring`. A fine-tuning reports `finetuning`, and an adaptation
    `adapting` with the round's number, instead of the three stages after `loading`.
    """
    step: int = 0
    steps: int = 0
    """The total step count of this stage, or 0 if it has no steps."""
    epoch: int = 0
    """The number of epochs completed in this stage."""
    loss: float | None = None
    validation_accuracy: float | None = None
    """Set at the end of each `training` epoch, or of at most twenty epochs in a long run."""
    note: str = ""
    """A one-time message for the user, such as the list of skipped files."""


type ProgressCallback = Callable[[Progress], None]
"""A callback may raise an exception to stop the training."""


def ignore_progress(progress: Progress) -> None:
    """Discard `progress`. This is the default `ProgressCallback`."""


def validate_training_request(request: TrainingRequest) -> None:
    """Raise unless the architecture, recipe, model name and data directory are valid."""
    from rangeline.shared.models import validate_model_name
    from rangeline.training.architectures import find_architecture

    find_architecture(request.architecture).apply_recipe_overrides(request.recipe)
    validate_model_name(request.name)
    validate_data_directory(request.data)


def validate_derivation_request(request: DerivationRequest) -> None:
    """Raise unless the fields, the model name and the data directory are valid."""
    from rangeline.shared.models import validate_model_name

    to_record(msgspec.to_builtins(request), type(request))  # A constructor checks no bounds.
    validate_model_name(request.get_model_name())
    validate_data_directory(request.data, is_labelled=not isinstance(request, AdaptationRequest))


def validate_data_directory(data: str, *, is_labelled: bool = True) -> None:
    """Raise unless `data` is a directory that contains at least one file, at any depth."""
    layout = "that has a subdirectory of chips for each class" if is_labelled else "of chips"
    hint = f"Specify a directory {layout}."
    if not os.path.isdir(data):  # noqa: PTH112 - returns False if the name is too long
        raise NotFoundError(f"{data:.500} is not a directory. {hint}")
    if not any(files for _, _, files in os.walk(data, followlinks=True)):
        raise InvalidInputError(f"{data} contains no readable file. {hint}")
