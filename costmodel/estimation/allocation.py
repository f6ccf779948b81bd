"""Assigns layers to the host or the device, and weights to the on-chip parameter cache."""

import numpy as np

from rangeline.costmodel.accelerator import Accelerator, Compute, Host
from rangeline.costmodel.graph.layers import BoolArray, FloatArray, Layers


class LayerAllocation:
    """Where each layer runs and which weights are cached, as arrays of shape (layer,).

    Activation sizes are for one input. `cache_bytes` limits the parameter cache.
    """

    def __init__(
        self,
        layers: Layers,
        accelerator: Accelerator,
        cache_bytes: float | None = None,
        batch: int = 1,
    ) -> None:
        columns, word_bytes = layers.columns, accelerator.memory.word_bytes
        host_ms = _estimate_host_ms(layers, accelerator.host) * batch
        self.unsupported, self.on_host = _split_host_layers(layers, accelerator.compute, host_ms)
        self.host_ms = host_ms * self.on_host
        """Host latency for the whole batch."""
        self.on_device = ~self.on_host
        self.is_unfused = self.on_device & ~columns.fused
        self.starts_call = self.on_device & (columns.first | np.append(True, self.on_host[:-1]))
        returns_to_host = self.on_device & np.append((columns.first | self.on_host)[1:], True)
        self.link_bytes = (
            columns.inputs * self.starts_call + columns.outputs * returns_to_host
        ) * word_bytes
        """Activation bytes transferred to and from the host."""
        self.working_bytes = (columns.inputs + columns.outputs) * self.is_unfused * word_bytes
        self.cache_capacity_bytes = max(
            accelerator.buffer_bytes - float(self.working_bytes.max()), 0.0
        )
        """Parameter cache size: the buffer minus the activations of the largest layer."""
        self.weight_bytes = columns.weights * self.on_device * word_bytes
        available_bytes = (
            self.cache_capacity_bytes
            if cache_bytes is None
            else min(cache_bytes, self.cache_capacity_bytes)
        )
        self.cached_bytes = _allocate_cache(self.weight_bytes, available_bytes)


def _estimate_host_ms(layers: Layers, host: Host | None) -> FloatArray:
    """Return the latency of each layer on `host` for one input, or zeros without a host."""
    columns = layers.columns
    if host is None:
        return np.zeros_like(columns.macs)
    return (columns.macs / host.gmacs_per_s + columns.operations / host.gops_per_s) * 1e-6


def _split_host_layers(
    layers: Layers, compute: Compute, host_ms: FloatArray
) -> tuple[BoolArray, BoolArray]:
    """Return masks of the layers that the device does not support, and of those run on the host.

    The host also runs any segment between unsupported layers that contains no GEMM, or whose
    `host_ms` is less than the overhead of a device call.
    """
    columns = layers.columns
    missing_operators = layers.operators.difference(compute.operators or ())
    unsupported = layers.match_operators(
        frozenset() if compute.operators is None else missing_operators
    )
    unsupported &= columns.is_gemm | (columns.operations > 0)
    if not compute.multiplies_activations:
        unsupported |= columns.computed_filter
    if not unsupported.any():
        return unsupported, unsupported
    segment_indices = np.cumsum(unsupported)
    has_gemm = np.bincount(segment_indices, columns.is_gemm & ~unsupported) > 0
    exceeds_call_overhead = (
        np.bincount(segment_indices, host_ms * ~unsupported) > compute.call_overhead_us / 1000
    )
    return unsupported, unsupported | ~(has_gemm & exceeds_call_overhead)[segment_indices]


def _allocate_cache(weight_bytes: FloatArray, remaining_bytes: float) -> FloatArray:
    """Return the cached bytes of each layer, caching whole layers first-fit in execution order."""
    cached = weight_bytes * (np.cumsum(weight_bytes) <= remaining_bytes)
    remaining_bytes -= cached.sum()
    for index in np.flatnonzero(
        (cached < weight_bytes) & (weight_bytes <= remaining_bytes)
    ).tolist():
        if weight_bytes[index] <= remaining_bytes:
            cached[index] = weight_bytes[index]
            remaining_bytes -= weight_bytes[index]
    return cached
