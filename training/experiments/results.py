"""The result of one run of an experiment. It is cached as JSON, so field names must not change."""

from msgspec import field

from rangeline.shared.schema import Record
from rangeline.training.evaluation.confidence_intervals import ProportionEstimate
from rangeline.training.experiments.specs import TestSetName


class RunResult(Record, frozen=True, kw_only=True):
    accuracy: dict[TestSetName, ProportionEstimate] = field(default_factory=dict)
    figures: dict[str, dict[int, float]] = field(default_factory=dict)
    """The metrics from `ExperimentSpec.measure`, by name and track length."""
    n_parameters: int | None = None
    macs: int | None = None
    cpu_seconds: float = 0.0
    error: str | None = None
    """Why the run failed. A failed run is not cached, so the next invocation retries it."""
