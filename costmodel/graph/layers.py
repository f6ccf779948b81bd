"""The cost model's representation of a network: layer dimensions, without weight values."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from rangeline.shared.schema import Record

type LayerKind = Literal[
    "product", "activation", "pooling", "normalisation", "elementwise", "movement"
]
type Shape = tuple[int, ...]
type FloatArray = NDArray[np.float64]
type BoolArray = NDArray[np.bool_]
SequenceLength = Annotated[int, Meta(ge=1, le=4096)]
Pixels = Annotated[int, Meta(ge=1, le=8192)]


class InputSize(Record, frozen=True, kw_only=True):
    """Overrides for the size of a network's input. None retains the network's size."""

    sequence_length: SequenceLength | None = None
    pixels: Pixels | None = None
    """Side length of a square image."""

    def get_resized_axes(self, rank: int) -> dict[int, int]:
        """Return the overriding sizes by axis index, for an input with `rank` axes.

        Rank 3 is (batch, step, feature) and rank 4 is (batch, channel, row, column).
        """
        if rank == 3 and self.sequence_length:
            return {1: self.sequence_length}
        if rank == 4 and self.pixels:
            return {2: self.pixels, 3: self.pixels}
        return {}

    def resize_shape(self, shape: Shape) -> Shape:
        """Return `shape`, which includes the batch axis, with the overrides applied."""
        resized_axes = self.get_resized_axes(len(shape))
        return tuple(resized_axes.get(axis, size) for axis, size in enumerate(shape))


DEFAULT_SIZE = InputSize()


class Layer(Record, frozen=True, kw_only=True, omit_defaults=True):
    """One layer of a network. Sizes are element counts for a batch of one.

    A GEMM (`kind` is "product") multiplies an (m, k) input by a (k, n) filter, for `groups`
    independent groups and `steps` sequential steps. Any other layer performs `operations` on the
    vector unit.
    """

    name: str
    op: str
    """The ONNX operator."""
    kind: LayerKind
    inputs: int
    outputs: int
    weights: int = 0
    """Number of constant elements that no earlier layer uses."""
    operations: int = 0
    m: int = 0
    k: int = 0
    n: int = 0
    groups: int = 1
    steps: int = 1
    computed_filter: bool = False
    """The filter is an activation, as in attention, so a batch cannot share it."""
    fused: bool = False
    """Whether the layer is fused into the preceding layer, and so causes no memory traffic."""
    first: bool = False
    """Whether the layer is the first of a graph, and so starts a call from the host."""

    @property
    def macs(self) -> int:
        return self.m * self.k * self.n * self.groups * self.steps


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class LayerColumns:
    """The fields of `Layer` as arrays of shape (layer,), for vectorised estimation."""

    op: NDArray[np.str_]
    inputs: FloatArray
    outputs: FloatArray
    weights: FloatArray
    operations: FloatArray
    m: FloatArray
    k: FloatArray
    n: FloatArray
    groups: FloatArray
    steps: FloatArray
    macs: FloatArray
    computed_filter: BoolArray
    fused: BoolArray
    first: BoolArray
    is_gemm: BoolArray
    is_activation: BoolArray


class Layers(msgspec.Struct, frozen=True, kw_only=True, eq=False, dict=True):
    """The layers of a network in execution order, and the shapes of its inputs."""

    rows: tuple[Layer, ...]
    input_shapes: tuple[Shape, ...]

    @classmethod
    def from_networks(cls, networks: Iterable[Layers]) -> Layers:
        """Return the layers of `networks` run in sequence, as the members of an ensemble are."""
        parts = list(networks)
        return cls(
            rows=tuple(row for part in parts for row in part.rows),
            input_shapes=tuple(shape for part in parts for shape in part.input_shapes),
        )

    @cached_property
    def macs(self) -> int:
        """Number of multiply-accumulate operations in the GEMMs of one inference."""
        return sum(row.macs for row in self.rows)

    @cached_property
    def weights(self) -> int:
        return sum(row.weights for row in self.rows)

    @cached_property
    def operators(self) -> frozenset[str]:
        return frozenset(row.op for row in self.rows)

    def match_operators(self, operators: frozenset[str]) -> BoolArray:
        """Return a mask of shape (layer,) that is true where the layer's `op` is in `operators`."""
        mask = np.zeros(len(self.rows), bool)
        for operator in self.operators & operators:
            mask |= self.columns.op == operator
        return mask

    @cached_property
    def columns(self) -> LayerColumns:
        def build_column(field: str, dtype: type) -> NDArray:  # type: ignore[type-arg]
            return np.array([getattr(row, field) for row in self.rows], dtype)

        sizes = ("inputs", "outputs", "weights", "operations", "m", "k", "n", "groups", "steps")
        kinds = build_column("kind", str)
        return LayerColumns(
            op=build_column("op", str),
            **{field: build_column(field, float) for field in (*sizes, "macs")},
            **{field: build_column(field, bool) for field in ("computed_filter", "fused", "first")},
            is_gemm=kinds == "product",
            is_activation=kinds == "activation",
        )
