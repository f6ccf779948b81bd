"""Job records. They are stored separately from RQ's jobs, which expire."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Final, Literal

from rangeline.shared.models import Provenance
from rangeline.shared.schema import Record
from rangeline.training.requests import (
    AdaptationRequest,
    CalibrationRequest,
    EvaluationRequest,
    FinetuningRequest,
    Progress,
    Request,
    SearchRequest,
    TrainingRequest,
)

JobKind = Literal["training", "evaluation", "search", "calibration", "finetuning", "adaptation"]
JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]

_JOB_KINDS: Final[Mapping[type[Request], JobKind]] = {
    TrainingRequest: "training",
    EvaluationRequest: "evaluation",
    SearchRequest: "search",
    CalibrationRequest: "calibration",
    FinetuningRequest: "finetuning",
    AdaptationRequest: "adaptation",
}


class RequestEnvelope(Record, frozen=True, kw_only=True, omit_defaults=True):
    """One request, stored in the field that is named after its kind."""

    training: TrainingRequest | None = None
    evaluation: EvaluationRequest | None = None
    search: SearchRequest | None = None
    calibration: CalibrationRequest | None = None
    finetuning: FinetuningRequest | None = None
    adaptation: AdaptationRequest | None = None

    def __post_init__(self) -> None:
        if not any(getattr(self, kind) for kind in _JOB_KINDS.values()):
            fields = ", ".join(f"`{kind}`" for kind in _JOB_KINDS.values())
            raise ValueError(f"a job requires one of {fields}.")

    @property
    def kind(self) -> JobKind:
        return next(kind for kind in _JOB_KINDS.values() if getattr(self, kind))

    @property
    def request(self) -> Request:
        request: Request = getattr(self, self.kind)
        return request


def to_request_fields(request: Request) -> dict[str, Any]:
    """Return `request` keyed by its `RequestEnvelope` field name."""
    return {_JOB_KINDS[type(request)]: request}


class CurvePoint(Record, frozen=True, kw_only=True, omit_defaults=True):
    """One point of a job's learning curve: a training epoch or a search trial."""

    number: int = 0
    loss: float | None = None
    validation_accuracy: float | None = None


class Job(RequestEnvelope, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    state: JobState
    submit_time: datetime
    start_time: datetime | None = None
    end_time: datetime | None = None
    workers: tuple[str, ...] = ()
    """HOST:PID of each worker that holds a lease on the job."""
    attempts: int = 0
    """The number of attempts that workers have claimed."""
    crashes: int = 0
    """The number of crashes since a new point was last added to `curve`."""
    progress: Progress | None = None
    curve: tuple[CurvePoint, ...] = ()
    """Empty unless the job is read with `with_curve`."""
    study: str | None = None
    """The name of a search's Optuna study."""
    model: str | None = None
    """NAME@VERSION of the model that the job created or evaluated."""
    provenance: Provenance | None = None
    """The model's resolved recipe and seed, data fingerprint, and library versions."""
    result: dict[str, Any] | None = None
    """A training's per-class metrics, an evaluation's metrics, or another job's summary."""
    error: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")


class LogLine(Record, frozen=True, kw_only=True):
    cursor: str
    time: datetime
    text: str
