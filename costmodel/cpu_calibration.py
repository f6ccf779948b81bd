"""Calibrates an accelerator description to one CPU core by timing graphs in ONNX Runtime."""

import platform
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Final

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rangeline.costmodel.graph.layers import DEFAULT_SIZE, Layers, Shape
from rangeline.costmodel.graph.onnx_reader import read_graph
from rangeline.shared.models.recognizer import open_session

DEFAULT_WATTS: Final = 10.0

_SIMD_LANES: Final = 16
_CHAIN_LENGTH: Final = 8
_PROBE_DURATION_S: Final = 0.15
_GEMM_PROBES: Final = (  # (operator, input shape, weight shape) of typical layers
    ("Conv", (1, 64, 16, 16), (64, 64, 3, 3)),
    ("Conv", (1, 256, 4, 4), (256, 256, 3, 3)),
    ("Conv", (1, 96, 8, 8), (96, 96, 1, 1)),
    ("MatMul", (32, 128), (128, 128)),
)


def measure_cpu(*, busy_w: float = DEFAULT_WATTS, idle_w: float = 0.0) -> str:
    """Time microbenchmarks on one core and return the TOML text of an equivalent accelerator.

    Power is not measured: `busy_w` and `idle_w` are the core's busy and idle power in watts.
    """
    call_s, _ = _measure_operator_chain((1, 1), ["Relu"])
    chain_s, _ = _measure_operator_chain((1, 4), ["Abs", "Neg"] * 50)
    layer_s = max(chain_s - call_s, 0) / 100

    def measure_net_time(
        shape: Shape, ops: Sequence[str], weights: Shape = ()
    ) -> tuple[float, Layers]:
        """Return the seconds and layers of an operator chain, less call and layer overheads."""
        total_s, layers = _measure_operator_chain(shape, ops, weights)
        return max(total_s - call_s - len(ops) * layer_s, total_s / 10), layers

    gemm_timings = [
        measure_net_time(shape, [op] * _CHAIN_LENGTH, weights)
        for op, shape, weights in _GEMM_PROBES
    ]
    macs_per_s = statistics.harmonic_mean(layers.macs / time_s for time_s, layers in gemm_timings)
    clock_hz = macs_per_s / _SIMD_LANES
    vector_s, vector = measure_net_time(
        (32, 128), ["Softmax", "Sigmoid", "Gelu", "Transpose"] * _CHAIN_LENGTH
    )
    # A depthwise convolution is typically limited by cache bandwidth.
    depthwise_s, depthwise = measure_net_time(
        (1, 256, 16, 16), ["Conv"] * _CHAIN_LENGTH, (256, 1, 3, 3)
    )
    streaming_s, streamed = measure_net_time((1, 2048), ["MatMul"] * 4, (2048, 2048))
    dynamic_w = max(busy_w - idle_w, 0)
    operations_per_s = vector.columns.operations.sum() / vector_s
    buffer_bytes_per_s = (
        4 * (depthwise.columns.inputs + depthwise.columns.outputs).sum() / depthwise_s
    )
    *_, scratchpad_kib, buffer_kib = _read_cache_sizes_kib()
    return f"""\
# One {platform.machine()} core under ONNX Runtime, from `rangeline measure-cpu`.

[compute]
rows = 1
columns = {_SIMD_LANES} # nominal: clock_mhz is derived from the measured rate
systolic = false
clock_mhz = {clock_hz / 1e6:.0f} # measured: {macs_per_s / 1e9:.1f} GMAC/s in float32
vector_ops_per_cycle = {operations_per_s / clock_hz:.3f} # measured
call_overhead_us = {call_s * 1e6:.1f} # measured; add per-frame preprocessing and transport
layer_overhead_us = {layer_s * 1e6:.2f} # measured

[memory]
word_bytes = 4
scratchpad_kib = {scratchpad_kib} # second-to-last cache level
buffer_kib = {buffer_kib} # last-level cache
buffer_bytes_per_cycle = {buffer_bytes_per_s / clock_hz:.3f} # measured
off_chip_gb_per_s = {4 * streamed.weights / streaming_s / 1e9:.2f} # measured

[power] # not measured: {busy_w:g} W of busy power is attributed to arithmetic
idle_w = {idle_w:.3f}
mac_pj = {dynamic_w / macs_per_s * 1e12:.1f}
vector_op_pj = {dynamic_w / operations_per_s * 1e12:.1f}
scratchpad_pj_per_byte = 0
buffer_pj_per_byte = 0
off_chip_pj_per_byte = 0
"""


def measure_inference_s(graph: bytes, shape: Shape) -> float:
    """Return the median CPU seconds of one single-threaded inference of the ONNX model `graph`.

    `shape` is the input shape. CPU time is less sensitive to other load than wall time.
    """
    session = open_session(graph, threads=1)
    feed = {session.get_inputs()[0].name: np.full(shape, 0.5, np.float32)}
    times_s: list[float] = []
    deadline = time.thread_time() + _PROBE_DURATION_S
    while (started := time.thread_time()) < deadline or len(times_s) < 7:
        session.run(None, feed)
        times_s.append(time.thread_time() - started)
    return float(np.median(times_s))


def _measure_operator_chain(
    shape: Shape, ops: Sequence[str], weights: Shape = ()
) -> tuple[float, Layers]:
    """Return the CPU seconds and the layers of the operators `ops` applied in sequence.

    `shape` is the input shape. If the shape `weights` is not empty, each operator has a separate
    weight tensor of that shape.
    """
    nodes, initializers = [], []
    for index, op in enumerate(ops):
        inputs = [f"x{index}"]
        if weights:
            # Distinct weights prevent deduplication; a sum near 1 prevents denormal outputs.
            value = (1 + index / 100) * weights[0] / np.prod(weights)
            inputs.append(f"w{index}")
            initializers.append(numpy_helper.from_array(np.full(weights, value, "f4"), inputs[1]))
        node = helper.make_node(op, inputs, [f"x{index + 1}"])
        if op == "Conv":
            node.attribute.append(helper.make_attribute("auto_pad", "SAME_UPPER"))
            node.attribute.append(helper.make_attribute("group", shape[1] // weights[1]))
        nodes.append(node)
    first = helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, shape)
    last = helper.make_tensor_value_info(f"x{len(ops)}", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "probe", [first], [last], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    data = model.SerializeToString()
    return measure_inference_s(data, shape), read_graph(data, DEFAULT_SIZE, keep_batch=True)


def _read_cache_sizes_kib() -> list[int]:
    """Return the cache sizes of CPU 0 in ascending order, or typical ones if sysfs lacks them."""
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    sizes = sorted(int(file.read_text().strip().removesuffix("K")) for file in files)
    return sizes if len(sizes) > 1 else [1024, 16384]
