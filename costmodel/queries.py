"""Cost queries, and the local files that accompany them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from rangeline.costmodel import (
    BEST,
    DEFAULT_PRESET,
    Accelerator,
    InputSize,
    Pixels,
    SequenceLength,
    preset,
    read_accelerator,
)
from rangeline.costmodel.placement import Workload
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.schema import Record

_Name = Annotated[str, Meta(min_length=1, max_length=1024)]


class _NetworkQuery(Record, frozen=True, kw_only=True):
    """The batch size and the input size overrides, which every query has."""

    batch: int = 1
    sequence_length: SequenceLength | None = None
    input_size: Pixels | None = None

    @property
    def size(self) -> InputSize:
        return InputSize(sequence_length=self.sequence_length, pixels=self.input_size)


class EstimateQuery(_NetworkQuery, frozen=True, kw_only=True):
    """A request for the cost of one batch of `model` on `accelerator`."""

    model: _Name
    accelerator: _Name = DEFAULT_PRESET
    dataflow: str = BEST
    array: str | None = None
    """Size `RxC` of a single systolic array that replaces the accelerator's arrays."""
    by_layer: bool = False

    def apply_array(self, accelerator: Accelerator) -> Accelerator:
        """Return `accelerator` with the systolic array that `array` specifies, if it is set."""
        if self.array is None:
            return accelerator
        if not (match := re.fullmatch(r"\s*(\d{1,9})\s*[xX×]\s*(\d{1,9})\s*", self.array)):
            raise InvalidInputError(
                f"`array` must be ROWSxCOLUMNS, such as 32x32, got {self.array!r:.80}."
            )
        return accelerator.replace_array(int(match[1]), int(match[2]))


class ComparisonQuery(_NetworkQuery, frozen=True, kw_only=True):
    """A request for the cost of every combination of model, accelerator and dataflow."""

    models: Annotated[tuple[_Name, ...], Meta(max_length=256)] = ()
    """Model names. An empty tuple means every architecture."""
    accelerators: Annotated[tuple[_Name, ...], Meta(max_length=16)] = (DEFAULT_PRESET,)
    dataflows: Annotated[tuple[str, ...], Meta(max_length=4)] = (BEST,)
    accuracy: Mapping[str, Annotated[float, Meta(ge=0, le=1)]] = {}
    """Accuracies by model name, measured on one test set. They override recorded accuracies."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Attachments:
    """The ONNX graphs and accelerators that accompany a query, keyed by the names that it uses.

    Only the caller's process resolves a name to a path; the service never does.
    """

    graphs: Mapping[str, Path | bytes] = field(default_factory=dict)
    accelerators: Mapping[str, Accelerator] = field(default_factory=dict)

    @classmethod
    def from_names(
        cls, models: Iterable[str], accelerators: Iterable[str], directory: Path = Path()
    ) -> Attachments:
        """Attach the `models` that end in .onnx and the `accelerators` that end in .toml.

        Relative paths are resolved against `directory`. Accelerator files are read immediately.
        """

        def resolve_paths(names: Iterable[str], suffix: str) -> dict[str, Path]:
            files = (name for name in names if name.lower().endswith(suffix))
            return {name: directory / Path(name).expanduser() for name in files}

        loaded_accelerators = {
            name: read_accelerator(path)
            for name, path in resolve_paths(accelerators, ".toml").items()
        }
        return cls(graphs=resolve_paths(models, ".onnx"), accelerators=loaded_accelerators)

    @classmethod
    def from_workload(cls, workload: Workload, directory: Path = Path()) -> Attachments:
        """Attach the files that `workload` names, resolving relative paths against `directory`."""
        models = (stream.model for stream in workload.streams)
        return cls.from_names(
            models, (device.accelerator for device in workload.devices), directory
        )

    def get_accelerator(self, name: str) -> Accelerator:
        """Return the attached accelerator `name`, or else the preset of that name."""
        return self.accelerators.get(name) or preset(name)


def select_query_fields(
    query_type: type[EstimateQuery | ComparisonQuery], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the entries of `arguments` that are fields of `query_type` and are not None.

    The client and the CLI name their parameters after those fields, and pass `locals()`.
    """
    fields = query_type.__struct_fields__
    return {name: arguments[name] for name in fields if arguments.get(name) is not None}
