"""Closed-form cycle and traffic counts of GEMMs on an array, for each dataflow.

A dataflow holds one tile of one of the three matrices stationary and streams the other two. The
array and each memory level differ only in the tile size. Results have shape (dataflow, layer).
"""

from collections.abc import Sequence
from typing import Final, Literal, NamedTuple

import numpy as np

from rangeline.costmodel.accelerator import Compute, Memory
from rangeline.costmodel.graph.layers import FloatArray, LayerColumns

type Dataflow = Literal["ws", "is", "os"]
DATAFLOWS: Final[tuple[Dataflow, ...]] = ("ws", "is", "os")

_M, _K, _N = range(3)
# The GEMM dimensions that map to the array's rows, to its columns, and to time.
_AXES: Final = {"ws": (_K, _N, _M), "is": (_K, _M, _N), "os": (_M, _N, _K)}


class PassCounts(NamedTuple):
    """Number of times that each matrix is transferred across a memory level."""

    inputs: FloatArray
    filters: FloatArray
    outputs: FloatArray


class GemmWorkload:
    """The GEMMs of a network for one batch. Other layers have zero elements."""

    def __init__(self, layers: LayerColumns, batch: int, dataflows: Sequence[Dataflow]) -> None:
        is_filter_computed = layers.computed_filter
        m, k, n = layers.m * np.where(is_filter_computed, 1, batch), layers.k, layers.n
        self._groups = layers.groups * np.where(is_filter_computed, batch, 1)
        self._steps = layers.steps * layers.is_gemm
        self._axes = np.array([_AXES[dataflow] for dataflow in dataflows]).T
        self._row_extent, self._column_extent, self._streamed_extent = np.maximum((m, k, n), 1)[
            self._axes
        ]
        count = self._groups * self._steps
        self.inputs = m * k * count
        """Input elements after im2col expansion."""
        self.filters = k * n * count
        self.outputs = m * n * count
        self.stored_inputs = (
            layers.inputs * batch * layers.is_gemm - is_filter_computed * self.filters
        )
        """Input elements as stored in memory, without im2col expansion."""
        np.clip(self.stored_inputs, 0, self.inputs, out=self.stored_inputs)

    def count_cycles(self, compute: Compute) -> FloatArray:
        """Return the stall-free cycles on the arrays of `compute`, shape (dataflow, layer).

        For one systolic array this is SCALE-Sim's result plus one, because SCALE-Sim reports the
        index of the last cycle.
        """
        rows, columns = compute.rows, compute.columns
        # Small groups, as in a depthwise convolution, are packed into one tile. In a systolic
        # array, packed groups need disjoint rows and columns.
        packed_group_count = np.floor(columns / self._column_extent)
        latency: FloatArray | int = 0
        if compute.systolic:
            packed_group_count = np.minimum(packed_group_count, np.floor(rows / self._row_extent))
            preloads = self._axes[2, :, np.newaxis] != _K
            latency = rows + columns - 2 + rows * preloads
        tiles = np.ceil(self._row_extent / rows) * np.ceil(self._column_extent / columns)
        tiles *= np.ceil(self._groups / np.maximum(packed_group_count, 1))
        # With fewer tiles than PEs, the streamed dimension is split among the PEs.
        streamed = np.ceil(self._streamed_extent / np.maximum(np.floor(compute.pes / tiles), 1))
        cycle_counts: FloatArray = np.ceil(tiles / compute.pes) * (latency + streamed) * self._steps
        return cycle_counts

    def count_passes(
        self, tile_rows: FloatArray | int, tile_columns: FloatArray | int
    ) -> PassCounts:
        """Return the transfers of each matrix for stationary tiles of `tile_rows` × `tile_columns`.

        A matrix is transferred once per tile along the GEMM dimension that it lacks.
        """
        tiles = np.ones((3, *self._row_extent.shape))
        dataflow_indices = np.arange(len(self._row_extent))
        tiles[self._axes[0], dataflow_indices] = np.ceil(self._row_extent / tile_rows)
        tiles[self._axes[1], dataflow_indices] = np.ceil(self._column_extent / tile_columns)
        return PassCounts(inputs=tiles[_N], filters=tiles[_M], outputs=tiles[_K])

    def count_memory_passes(
        self, capacity_bytes: float, memory: Memory, compute: Compute
    ) -> PassCounts:
        """Return the transfers of each matrix into a memory of `capacity_bytes`.

        Half of the capacity holds the stationary tile, shaped to minimise traffic, and half holds
        the streamed operands.
        """
        is_output_stationary = self._axes[2, :, np.newaxis] == _K
        capacity_elements = (
            capacity_bytes
            / 2
            / np.where(is_output_stationary, memory.partial_sum_bytes, memory.word_bytes)
        )
        # Splitting k causes partial-sum traffic, so tiles that span k are longer along it.
        aspect_ratio = np.where(
            is_output_stationary, 1, 2 * memory.partial_sum_bytes / memory.word_bytes
        )
        rows = np.minimum(
            self._row_extent,
            np.maximum(
                np.sqrt(capacity_elements * aspect_ratio), capacity_elements / self._column_extent
            ),
        )
        rows = np.maximum(np.floor(rows), compute.rows)
        columns = np.floor(capacity_elements / np.minimum(rows, self._row_extent))
        passes = self.count_passes(rows, np.maximum(columns, compute.columns))
        # A recurrent layer's weights remain resident across steps if they all fit.
        steps = np.maximum(self._steps, 1)
        is_resident = self.filters / steps * memory.word_bytes <= capacity_bytes / 2
        return passes._replace(filters=passes.filters / np.where(is_resident, steps, 1))

    def compute_traffic_bytes(
        self, passes: PassCounts, inputs: FloatArray, memory: Memory
    ) -> FloatArray:
        """Return the bytes transferred in `passes`, with `inputs` input elements per layer.

        Every output pass except the last writes partial sums, which are read back.
        """
        words = inputs * passes.inputs + self.filters * passes.filters + self.outputs
        partial_sums = 2 * self.outputs * (passes.outputs - 1)
        return words * memory.word_bytes + partial_sums * memory.partial_sum_bytes
