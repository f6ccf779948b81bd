"""The input of the planner: streams, devices and constraints."""

from pathlib import Path
from typing import Annotated, Final, Literal

from msgspec import Meta

from rangeline.costmodel.graph.layers import InputSize, Pixels, SequenceLength
from rangeline.shared.errors import InvalidInputError, prefix_errors
from rangeline.shared.schema import Record, to_record
from rangeline.shared.toml import read_toml

MAX_STREAMS: Final = 32
MAX_DEVICE_KINDS: Final = 8

_Name = Annotated[str, Meta(min_length=1, max_length=1024)]
_Positive = Annotated[float, Meta(ge=1e-3, le=1e7)]


class Stream(Record, frozen=True, kw_only=True):
    """A Poisson stream of frames, each of which needs one inference of `model`."""

    model: _Name
    frames_per_s: _Positive
    latency_ms: _Positive
    """Target for queueing plus inference time, at the workload's `percentile`."""
    name: _Name | None = None
    sequence_length: SequenceLength | None = None
    input_size: Pixels | None = None

    @property
    def label(self) -> str:
        return self.name or self.model

    @property
    def size(self) -> InputSize:
        return InputSize(sequence_length=self.sequence_length, pixels=self.input_size)


class Device(Record, frozen=True, kw_only=True):
    """A device type that the planner may use."""

    accelerator: _Name
    count: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    """Number of devices available. None means unlimited."""


class Workload(Record, frozen=True, kw_only=True):
    """The streams to place, the available devices, and the constraints and objective."""

    streams: Annotated[tuple[Stream, ...], Meta(min_length=1, max_length=MAX_STREAMS)]
    devices: Annotated[tuple[Device, ...], Meta(min_length=1, max_length=MAX_DEVICE_KINDS)] = (
        Device(accelerator="coral-usb"),
        Device(accelerator="coral-dev-board"),
    )
    """The default is an unlimited number of the devices that are validated against hardware."""
    power_budget_w: _Positive | None = None
    percentile: Annotated[float, Meta(ge=50, le=99.99)] = 99.0
    max_utilisation: Annotated[float, Meta(ge=0.01, le=0.95)] = 0.8
    """Upper bound on device utilisation, as headroom for estimation error."""
    minimise: Literal["devices", "watts"] = "devices"
    """The primary objective. The other one breaks ties."""

    def __post_init__(self) -> None:
        names = [device.accelerator for device in self.devices]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{repeated[0]!r:.80} is listed twice. List it once, with a count")


def read_workload(path: Path) -> Workload:
    """Read and validate the workload in the TOML file `path`."""
    with prefix_errors(path):
        values = read_toml(path)
        lists = (value for value in values.values() if isinstance(value, list) and value)
        last_tables = (tables[-1] for tables in lists if isinstance(tables[-1], dict))
        for key in (key for table in last_tables for key in table):
            if key in Workload.__struct_fields__:  # TOML gives a key to the table above it
                raise InvalidInputError(f"move `{key}` up, before the first [[table]].")
        return to_record(values, Workload)
