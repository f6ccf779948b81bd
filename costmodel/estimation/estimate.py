"""Estimates the traffic, latency and energy of all layers under all dataflows, vectorised.

Arrays have shape (dataflow, layer) or (component, dataflow, layer) until a dataflow is selected.
"""

from typing import Final

import numpy as np

from rangeline.costmodel.accelerator import Accelerator
from rangeline.costmodel.estimation.allocation import LayerAllocation
from rangeline.costmodel.estimation.dataflows import DATAFLOWS, Dataflow, GemmWorkload, PassCounts
from rangeline.costmodel.estimation.report import Estimate
from rangeline.costmodel.graph.layers import FloatArray, Layers
from rangeline.costmodel.graph.operators import CLAMPS
from rangeline.shared.errors import InvalidInputError

MAX_BATCH: Final = 4096
BEST: Final = "best"

_MJ_PER_PJ: Final = 1e-9


def estimate(
    layers: Layers,
    accelerator: Accelerator,
    *,
    dataflow: str = BEST,
    batch: int = 1,
    cache_bytes: float | None = None,
) -> Estimate:
    """Estimate the latency and energy of `layers` on `accelerator` for `batch` inputs.

    `dataflow` is `ws`, `is`, `os` or `best`, which selects the fastest for each layer and breaks
    ties by energy. `cache_bytes` limits this network's part of the parameter cache.
    """
    dataflows = _parse_dataflows(dataflow)
    if not 1 <= batch <= MAX_BATCH:
        raise InvalidInputError(f"`batch` must be between 1 and {MAX_BATCH:,}, got {batch}.")
    compute, columns = accelerator.compute, layers.columns
    allocation = LayerAllocation(layers, accelerator, cache_bytes, batch)
    gemms = GemmWorkload(columns, batch, dataflows)
    array_passes = gemms.count_passes(compute.rows, compute.columns)
    traffic_bytes = _compute_memory_traffic(
        layers, accelerator, batch, allocation, gemms, array_passes
    )
    scratchpad, buffer, off_chip = traffic_bytes

    macs, operations = columns.macs * batch, columns.operations * batch
    takes_time = allocation.on_device & ~(columns.fused & layers.match_operators(CLAMPS))
    array_cycles = gemms.count_cycles(compute) * allocation.on_device
    vector_cycles = np.ceil(operations * takes_time / compute.vector_ops_per_cycle)
    cycle_ms = 1e-3 / compute.clock_mhz
    overhead_us = allocation.starts_call * compute.call_overhead_us
    overhead_us += allocation.is_unfused * compute.layer_overhead_us
    limits_ms = _stack_broadcast(
        array_cycles * (cycle_ms / compute.efficiency),
        vector_cycles * cycle_ms,
        buffer * (cycle_ms / (accelerator.memory.buffer_bytes_per_cycle * compute.pes)),
        off_chip * (1e-6 / accelerator.memory.off_chip_gb_per_s),
        overhead_us * 1e-3,
        allocation.host_ms,
    )
    # Within a layer, transfers overlap computation.
    latencies_ms = limits_ms[:4].max(axis=0) + limits_ms[4] + limits_ms[5]

    power = accelerator.power
    vector_mj = operations * allocation.on_device * (power.vector_op_pj * _MJ_PER_PJ)
    energies_mj = _stack_broadcast(
        macs * allocation.on_device * (power.mac_pj * _MJ_PER_PJ),
        vector_mj * columns.is_activation,
        vector_mj * ~columns.is_activation,
        scratchpad * (power.scratchpad_pj_per_byte * _MJ_PER_PJ),
        buffer * (power.buffer_pj_per_byte * _MJ_PER_PJ),
        off_chip * (power.off_chip_pj_per_byte * _MJ_PER_PJ),
        allocation.host_ms * (accelerator.host.busy_w if accelerator.host else 0.0),
        latencies_ms * power.idle_w,
    )

    is_fastest = latencies_ms == latencies_ms.min(axis=0)
    best = np.where(is_fastest, energies_mj.sum(axis=0), np.inf).argmin(axis=0)
    layer_indices = np.arange(len(best))
    elements = np.array((gemms.inputs, gemms.filters, gemms.outputs)) * allocation.on_device
    return Estimate(
        layers=layers,
        accelerator=accelerator,
        dataflow=dataflow,
        batch=batch,
        allocation=allocation,
        layer_dataflows=np.array(dataflows)[best],
        compute_cycles=array_cycles[best, layer_indices] + vector_cycles,
        array_traffic=np.array(array_passes)[:, best, layer_indices] * elements,
        traffic_bytes=traffic_bytes[:, best, layer_indices],
        energies_mj=energies_mj[:, best, layer_indices],
        limits_ms=limits_ms[:, best, layer_indices],
        latencies_ms=latencies_ms[best, layer_indices],
    )


def _compute_memory_traffic(
    layers: Layers,
    accelerator: Accelerator,
    batch: int,
    allocation: LayerAllocation,
    gemms: GemmWorkload,
    array_passes: PassCounts,
) -> FloatArray:
    """Return the scratchpad, buffer and off-chip bytes, shape (3, dataflow, layer)."""
    memory, columns = accelerator.memory, layers.columns
    vector_bytes = (allocation.working_bytes * batch + allocation.weight_bytes) * ~columns.is_gemm

    def compute_tiled_traffic(capacity_bytes: float) -> FloatArray:
        passes = gemms.count_memory_passes(capacity_bytes, memory, accelerator.compute)
        return gemms.compute_traffic_bytes(passes, gemms.stored_inputs, memory) + vector_bytes

    # One transfer of the streamed weights serves all inputs whose activations fit on the chip.
    free_bytes = accelerator.buffer_bytes - allocation.cached_bytes.sum()
    resident_input_count = np.maximum(
        np.floor(free_bytes / np.maximum(allocation.working_bytes, 1)), 1
    )
    transfer_count = np.ceil(batch / resident_input_count)
    transfer_count *= np.where(allocation.weight_bytes > free_bytes, columns.steps, 1)
    off_chip = (
        allocation.weight_bytes - allocation.cached_bytes
    ) * transfer_count + allocation.link_bytes * batch
    if (spills := allocation.working_bytes > accelerator.buffer_bytes).any():
        off_chip = np.where(spills, compute_tiled_traffic(accelerator.buffer_bytes), off_chip)
    scratchpad = gemms.compute_traffic_bytes(array_passes, gemms.inputs, memory)
    return (
        _stack_broadcast(scratchpad, compute_tiled_traffic(memory.scratchpad_kib * 1024), off_chip)
        * allocation.on_device
    )


def _parse_dataflows(name: str) -> tuple[Dataflow, ...]:
    """Return the dataflows to evaluate for `name`: all three for `best`, otherwise one."""
    if matches := tuple(dataflow for dataflow in DATAFLOWS if name in (dataflow, BEST)):
        return matches
    raise InvalidInputError(f"`dataflow` must be ws, is, os or best, got {name!r:.80}.")


def _stack_broadcast(*parts: FloatArray) -> FloatArray:
    """Broadcast `parts` to (dataflow, layer) and stack them, faster than `np.stack` does."""
    stacked = np.empty((len(parts), *next(part.shape for part in parts if part.ndim == 2)))
    for index, part in enumerate(parts):
        stacked[index] = part
    return stacked
