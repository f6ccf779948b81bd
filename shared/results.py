"""The result records that clients receive."""

from datetime import datetime

from rangeline.shared.schema import Record


class Answer(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A prediction and the model version that made it, or an error."""

    model: str = ""
    version: int = 0
    label: str | None = None
    """The most probable class, or None if `in_distribution_score` is below the threshold."""
    probabilities: dict[str, float] = {}  # noqa: RUF012 - msgspec copies the default
    chips: int = 0
    """The number of chips that were fused into this prediction."""
    in_distribution_score: float | None = None
    """Higher for a target that is more like the training data; the default threshold is 0. None
    for an error, an uncalibrated model, or a result that release 0.3.0 or earlier stored."""
    error: str | None = None


class Result(Answer, frozen=True, kw_only=True, omit_defaults=True):
    """The prediction for one frame. Times are nanoseconds since the Unix epoch."""

    track: str
    frame: str
    source: str = ""
    capture_time_ns: int | None = None
    accept_time_ns: int | None = None
    answer_time_ns: int | None = None
    cursor: str = ""
    """Pass this as `after` to resume watching from the next result."""
    duplicate: bool = False
    """The frame's id was already in its track: this is the result of the earlier frame, and the
    new chip was not used. Set by the client's `stream` and `send`; never stored."""


class ModelSummary(Record, frozen=True, kw_only=True):
    """One model version, as listed by the model store."""

    name: str
    version: int
    live: bool = False
    classes: tuple[str, ...]
    architectures: tuple[str, ...]
    """One entry for each ensemble member, or a single entry."""
    create_time: datetime
    validation_accuracy: float | None = None
    """Single-chip accuracy on the validation split. None for an ensemble."""
    data_fingerprint: str = ""
    """A hash of the training chips. Accuracies are comparable between equal fingerprints."""
