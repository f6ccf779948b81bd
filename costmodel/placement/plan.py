"""The output of the planner: device pools and constraint violations."""

from typing import Literal

from rangeline.shared.schema import Record


class StreamAssignment(Record, frozen=True, kw_only=True):
    """A stream, or the part of its frame rate, that one pool serves."""

    stream: str
    model: str
    frames_per_s: float
    inference_ms: float
    tail_ms: float
    target_ms: float
    streamed_weight_bytes: float
    """Weights that do not fit in the parameter cache and are transferred for every frame."""
    host_operators: tuple[str, ...]
    host_only: bool
    """Whether all layers run on the host, because offloading would be slower."""


class Pool(Record, frozen=True, kw_only=True):
    """Identical devices that hold the same models and receive frames by random load balancing."""

    accelerator: str
    count: int
    utilisation: float
    watts: float
    """Total power of all devices in the pool."""
    streams: tuple[StreamAssignment, ...]


class ConstraintViolation(Record, frozen=True, kw_only=True):
    """A constraint whose requested value `asked` was not met, and the `nearest` feasible value."""

    constraint: Literal["latency_ms", "count", "power_budget_w"]
    subject: str
    """The stream or accelerator that the constraint applies to."""
    asked: float
    nearest: float
    message: str


class Plan(Record, frozen=True, kw_only=True):
    """A placement. If it is not `feasible`, it is valid once every violation is corrected."""

    feasible: bool
    optimal: bool
    """Whether all stream groupings were searched and the solver did not time out."""
    percentile: float
    devices: int
    watts: float
    pools: tuple[Pool, ...]
    shortfalls: tuple[ConstraintViolation, ...] = ()
    feasible_rate_share: float | None = None
    """Fraction of every frame rate that would be feasible with no other change."""
    feasible_latency_factor: float | None = None
    """Factor on every latency target that would be feasible with no other change."""
