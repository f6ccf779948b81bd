"""Serializable records of a search, and its callback. Imports neither Optuna nor the cost model.

The field names are stored in Optuna attributes and job results, so they must not change.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Final, Literal

from msgspec import field

from rangeline.shared.schema import Record
from rangeline.training.evaluation.class_metrics import ClassMetrics
from rangeline.training.requests import CostMetric, Progress, ProgressCallback, ignore_progress

TrialEndState = Literal["complete", "pruned", "failed", "discarded", "interrupted"]
"""`failed`: training raised an error, such as divergence. `discarded`: the trial was not trained.
`interrupted`: its process exited."""

COST_UNITS: Final[dict[CostMetric, str]] = {"latency": "ms", "energy": "mJ", "size": "MB"}


class InferenceCost(Record, frozen=True, kw_only=True):
    """The cost model's estimate for one inference."""

    latency_ms: float
    energy_mj: float
    size_mb: float

    def get_value(self, metric: CostMetric) -> float:
        return {"latency": self.latency_ms, "energy": self.energy_mj, "size": self.size_mb}[metric]


class TrialRecord(Record, frozen=True, kw_only=True):
    """The parameters and result of a finished trial."""

    number: int
    state: TrialEndState
    parameters: dict[str, Any] = field(default_factory=dict)
    accuracy: float | None = None
    """Validation accuracy after the last epoch."""
    epochs: int = 0
    cpu_seconds: float = 0.0
    price: InferenceCost | None = None
    reason: str = ""
    """Why the trial failed, or was discarded or interrupted."""

    @property
    def is_trained(self) -> bool:
        """Whether the trial was trained, and so counts towards `SearchRequest.trials`."""
        return self.state in ("complete", "pruned", "failed")

    def format_status(self) -> str:
        """Return a log line with the trial's state and its accuracy or `reason`."""
        if self.reason or self.accuracy is None:
            return f"Trial {self.number} {self.state}: {self.reason}"
        return (
            f"Trial {self.number} {self.state} after epoch {self.epochs}: "
            f"validation {self.accuracy:.1%}."
        )


class SearchSummary(Record, frozen=True, kw_only=True):
    study: str
    accelerator: str
    trials: dict[TrialEndState, int]
    """The number of trials in each state."""
    cpu_seconds: float
    stored: TrialRecord
    """The trial whose model was published."""
    measure: CostMetric
    """The cost axis of `front`."""
    front: tuple[TrialRecord, ...]
    """The Pareto front in ascending order of cost, so the last trial is the most accurate."""
    class_metrics: dict[str, ClassMetrics] = field(default_factory=dict)
    """Validation results of the stored model, by class name."""


def count_trials_by_state(trials: Sequence[TrialRecord]) -> dict[TrialEndState, int]:
    return dict(Counter(trial.state for trial in trials))


class SearchCallback:
    """Receives the events of a search. Any method may raise to stop the search in this process."""

    def __init__(self, on_progress: ProgressCallback = ignore_progress) -> None:
        self._on_progress = on_progress

    def on_progress(self, progress: Progress) -> None:
        self._on_progress(progress)

    def on_study_opened(self, study: str) -> None:
        """Called after the Optuna study named `study` is created or loaded."""

    def on_trials_available(self) -> None:
        """Called when this process starts a trial and another process could start one too."""

    def on_trial_ended(self, trial: TrialRecord) -> None:
        """Called once for each trial, in the process that finishes it."""

    def on_waiting_for_trials(self) -> None:
        """Called on each poll while all remaining trials are running in other processes."""
