"""The validated description of an accelerator, read from a TOML file or a preset."""

import difflib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Final

from msgspec import Meta
from msgspec.structs import replace

from rangeline.costmodel.graph.operators import OPERATORS
from rangeline.shared.errors import InvalidInputError, NotFoundError, prefix_errors, suggest_choice
from rangeline.shared.schema import Record, apply_overrides, to_record
from rangeline.shared.toml import read_toml

_PRESETS_DIRECTORY: Final = Path(__file__).with_name("presets")
PRESETS: Final = tuple(sorted(file.stem for file in _PRESETS_DIRECTORY.glob("*.toml")))
DEFAULT_PRESET: Final = "paper-tpu"

Name = Annotated[str, Meta(min_length=1, max_length=100)]
_Count = Annotated[int, Meta(ge=1, le=4096)]
_Positive = Annotated[float, Meta(ge=1e-6, le=1e9)]
_NonNegative = Annotated[float, Meta(ge=0, le=1e9)]


class Compute(Record, frozen=True, kw_only=True):
    """The arithmetic units of an accelerator, and the operators that they support."""

    clock_mhz: _Positive
    pes: _Count = 1
    """Number of processing elements (PEs). Each has rows × columns multipliers and its memories."""
    rows: _Count
    columns: _Count
    systolic: bool = True
    """Whether the array is systolic, and fills and drains on every pass. Otherwise it is SIMD."""
    efficiency: Annotated[float, Meta(ge=0.001, le=1)] = 1.0
    """Fraction of cycles in which the array is not stalled by effects outside the model."""
    vector_ops_per_cycle: _Positive
    """Throughput of the whole chip for all layers other than GEMMs."""
    call_overhead_us: _NonNegative = 0.0
    layer_overhead_us: _NonNegative = 0.0
    operators: tuple[str, ...] | None = None
    """Names of the supported ONNX operators. None means all operators."""
    multiplies_activations: bool = True
    """Whether both operands of a GEMM may be activations, as in attention."""

    def __post_init__(self) -> None:
        if unknown := sorted(set(self.operators or ()) - OPERATORS):
            close_matches = difflib.get_close_matches(unknown[0][:80].title(), OPERATORS, n=1)
            hint = f"Did you mean {close_matches[0]!r}?" if close_matches else "Use ONNX's names."
            raise ValueError(f"{unknown[0]!r:.80} is not a supported operator. {hint}")


class Memory(Record, frozen=True, kw_only=True):
    """The memory hierarchy: a scratchpad and a buffer per PE, and the off-chip link."""

    word_bytes: Annotated[float, Meta(ge=0.125, le=8)]
    """Size of one weight or activation."""
    partial_sum_bytes: Annotated[float, Meta(ge=0.125, le=8)] = 4
    scratchpad_kib: _Positive
    """Capacity per PE of the memory that feeds the array."""
    buffer_kib: _Positive
    """Capacity per PE. The buffers hold activations and cache weights in the remaining space."""
    buffer_bytes_per_cycle: _Positive
    """Buffer bandwidth per PE."""
    off_chip_gb_per_s: _Positive
    """Bandwidth to DRAM, or to the host for a device without DRAM."""


class Power(Record, frozen=True, kw_only=True):
    """Idle power, and the dynamic energy per operation and per byte transferred."""

    idle_w: _NonNegative
    mac_pj: _NonNegative
    vector_op_pj: _NonNegative
    scratchpad_pj_per_byte: _NonNegative
    buffer_pj_per_byte: _NonNegative
    off_chip_pj_per_byte: _NonNegative


class Host(Record, frozen=True, kw_only=True):
    """The CPU core that runs the layers that the accelerator does not support."""

    gmacs_per_s: _Positive
    gops_per_s: _Positive
    busy_w: _NonNegative


class Accelerator(Record, frozen=True, kw_only=True):
    name: Name
    compute: Compute
    memory: Memory
    power: Power
    host: Host | None = None

    def __post_init__(self) -> None:
        supports_all_layers = self.compute.operators is None and self.compute.multiplies_activations
        if not supports_all_layers and self.host is None:
            raise ValueError(
                "a device that restricts compute.operators or compute.multiplies_activations "
                "needs a [host] table"
            )

    @property
    def buffer_bytes(self) -> float:
        """Total buffer capacity of all PEs."""
        return self.memory.buffer_kib * 1024 * self.compute.pes

    def replace_array(self, rows: int, columns: int) -> Accelerator:
        """Return a copy with one `rows` × `columns` systolic array, as SCALE-Sim models it.

        The total capacity and bandwidth of each memory level are unchanged.
        """
        if not (1 <= rows <= 4096 and 1 <= columns <= 4096):
            raise InvalidInputError(
                f"`array` must have 1 to 4096 rows and columns, got {rows}x{columns}."
            )
        pe_count, memory = self.compute.pes, self.memory
        return replace(
            self,
            name=f"{self.name} {rows}x{columns}",
            compute=replace(self.compute, pes=1, rows=rows, columns=columns, systolic=True),
            memory=replace(
                memory,
                scratchpad_kib=memory.scratchpad_kib * pe_count,
                buffer_kib=memory.buffer_kib * pe_count,
                buffer_bytes_per_cycle=memory.buffer_bytes_per_cycle * pe_count,
            ),
        )


@cache
def preset(name: str) -> Accelerator:
    """Return the built-in accelerator `name`, which must be in `PRESETS`."""
    if name not in PRESETS:
        raise NotFoundError(
            f"there is no accelerator named {name!r:.80}. {suggest_choice(name, PRESETS)} "
            "The name of an accelerator file must end in .toml."
        )
    return read_accelerator(_PRESETS_DIRECTORY / f"{name}.toml")


def read_accelerator(path: Path) -> Accelerator:
    """Read an accelerator from the TOML file `path`. Its `name` defaults to the file's stem."""
    with prefix_errors(path):
        return to_accelerator({"name": path.stem} | read_toml(path))


def to_accelerator(values: Mapping[str, Any]) -> Accelerator:
    """Validate `values` as an `Accelerator`. With a `base` key, they override that preset."""
    overrides = dict(values)
    if (base := overrides.pop("base", None)) is None:
        return to_record(overrides, Accelerator)
    return apply_overrides(preset(str(base)), overrides)
