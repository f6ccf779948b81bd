import csv
import itertools
import math

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangeline.costmodel import DATAFLOWS, PRESETS, Layers, estimate, onnx_layers, preset
from rangeline.shared.errors import InvalidInputError
from support.cost_cases import (
    REFERENCE_DIRECTORY,
    build_accelerator,
    build_gemm_layers,
    build_graph,
    build_node,
    needs_reference,
)

SMALL_CNN = onnx_layers(
    build_graph(
        [
            build_node("Conv", "x w", "a"),
            build_node("HardSwish", "a", "b"),
            build_node("Conv", "b depthwise", "c", group=64),
            build_node("Relu", "c", "d"),
            build_node("MaxPool", "d", "e", kernel_shape=[2, 2], strides=[2, 2]),
            build_node("Flatten", "e", "f"),
            build_node("Gemm", "f dense"),
        ],
        {"x": (1, 3, 68, 68)},
        {"w": (64, 3, 3, 3), "depthwise": (64, 1, 3, 3), "dense": (65536, 200)},
    )
)


def estimate_on_array(m, k, n, rows, columns, dataflow):
    accelerator = preset("paper-tpu").replace_array(rows, columns)
    return estimate(build_gemm_layers(m, k, n), accelerator, dataflow=dataflow).report().layers[0]


@needs_reference
def test_cycles_and_traffic_match_scale_sim():
    with (REFERENCE_DIRECTORY / "scalesim_cases.csv").open() as file:
        cases = list(csv.reader(file))[1:]
    assert len(cases) == 90
    for rows, columns, dataflow, *numbers in cases:
        rows, columns, m, n, k, cycles, inputs, filters, outputs = map(
            int, (rows, columns, *numbers)
        )
        if dataflow == "os":  # SCALE-Sim overcounts these output writes
            outputs -= math.ceil(m / rows) * math.ceil(n / columns) * (rows + columns)
        actual = estimate_on_array(m, k, n, rows, columns, dataflow)
        assert actual.compute_cycles == cycles + 1
        assert (actual.input_reads, actual.filter_reads, actual.output_writes) == (
            inputs,
            filters,
            outputs,
        )


@given(*[st.integers(1, 12)] * 3, *[st.integers(1, 5)] * 2, st.sampled_from(DATAFLOWS))
def test_array_traffic_matches_mac_enumeration(m, k, n, rows, columns, dataflow):
    inputs, filters, outputs = set(), set(), set()
    for i, j, o in itertools.product(range(m), range(k), range(n)):
        down, across = {"ws": (j, o), "is": (j, i), "os": (i, o)}[dataflow]
        tile = down // rows, across // columns
        inputs.add((tile, i, j))
        filters.add((tile, j, o))
        outputs.add((tile, i, o))
    actual = estimate_on_array(m, k, n, rows, columns, dataflow)
    assert actual.input_reads == len(inputs)
    assert (actual.filter_reads, actual.output_writes) == (len(filters), len(outputs))


def test_single_gemm_matches_manual_calculation():
    accelerator = build_accelerator(compute={"clock_mhz": 1}).replace_array(4, 2)
    cost = estimate(build_gemm_layers(10, 8, 6), accelerator, dataflow="ws").report()
    assert cost.compute_cycles == cost.cycles == 2 * 3 * (4 + 4 + 2 - 2 + 10)
    assert cost.latency_ms == pytest.approx(0.108)
    assert cost.utilisation == pytest.approx(480 / (108 * 8))
    # Inputs pass three tiles of columns, and 32-bit partial sums go out and back once.
    assert msgspec.structs.astuple(cost.traffic_bytes) == (240 + 48 + 60 + 480, 188, 80 + 60)
    dynamic_pj = 480 * 0.23 + 828 * 0.39 + 188 * 4.28 + 140 * 162.5
    assert cost.energy_mj - 0.108 * 0.375 == pytest.approx(dynamic_pj * 1e-9)


@pytest.mark.parametrize("name", PRESETS)
def test_layer_costs_sum_to_total_and_best_dataflow_minimises_latency(name):
    best = estimate(SMALL_CNN, preset(name)).report()
    assert sum(layer.latency_ms for layer in best.layers) == pytest.approx(best.latency_ms)
    assert sum(layer.energy_mj for layer in best.layers) == pytest.approx(best.energy_mj)
    assert sum(layer.macs for layer in best.layers) == best.macs
    fixed = [estimate(SMALL_CNN, preset(name), dataflow=d).report().layers for d in DATAFLOWS]
    for layer, *others in zip(best.layers, *fixed, strict=True):
        assert layer.latency_ms == min(other.latency_ms for other in others)
        assert 0 <= layer.utilisation <= 1


def test_activation_energy_is_separate_and_depends_on_operator():
    _, hard_swish, _, relu, pool, _ = estimate(SMALL_CNN, build_accelerator()).report().layers
    assert relu.energy_mj_by_part.activations == pytest.approx(64 * 64 * 64 * 0.115e-9)
    assert hard_swish.energy_mj_by_part.activations > 4 * relu.energy_mj_by_part.activations
    assert pool.energy_mj_by_part.activations == 0 < pool.energy_mj_by_part.vector


def test_uncached_weights_are_streamed_once_per_batch():
    wide = build_gemm_layers(1, 4000, 4000)
    one, eight = (estimate(wide, preset("coral-usb"), batch=n).report() for n in (1, 8))
    assert (one.limit, one.streamed_weight_bytes) == ("off-chip", 16e6)
    assert one.latency_ms > 16 / preset("coral-usb").memory.off_chip_gb_per_s
    assert eight.latency_ms < 1.1 * one.latency_ms
    assert estimate(wide, preset("paper-tpu")).report().streamed_weight_bytes == 0


@given(st.sampled_from(PRESETS), st.integers(2, 300))
def test_batch_latency_is_between_single_and_sequential_latency(name, batch):
    one, many = (estimate(SMALL_CNN, preset(name), batch=n).latency_ms for n in (1, batch))
    assert one < many <= batch * one


@pytest.mark.parametrize(
    ("memory", "level"), [({"scratchpad_kib": 64}, "buffer"), ({"buffer_kib": 256}, "off_chip")]
)
def test_larger_memory_reduces_traffic_at_next_level(memory, level):
    small = {"scratchpad_kib": 8, "buffer_kib": 16}
    layers = build_gemm_layers(1000, 1000, 1000)
    before, after = (
        estimate(layers, build_accelerator(memory=m)).report() for m in (small, small | memory)
    )
    assert getattr(after.traffic_bytes, level) < 0.6 * getattr(before.traffic_bytes, level)


def test_low_buffer_bandwidth_is_reported_as_limit():
    slow = build_accelerator(memory={"buffer_bytes_per_cycle": 0.5})
    assert estimate(build_gemm_layers(1000, 1000, 1000), slow).report().limit == "buffer"


def test_unsupported_layer_is_reported_and_runs_on_host():
    coral = build_accelerator(base="coral-usb", compute={"call_overhead_us": 1})
    cost = estimate(SMALL_CNN, coral).report()
    assert cost.host_operators == ("HardSwish",)
    assert [layer.op for layer in cost.layers if layer.on_host] == ["HardSwish"]
    assert cost.layers[1].latency_ms == pytest.approx(4 * 64 * 66 * 66 / 4e6)
    assert cost.layers[1].energy_mj_by_part.host > 0
    assert cost.layers[0].traffic_bytes.off_chip == 3 * 68 * 68 + 64 * 66 * 66
    assert cost.layers[2].latency_ms > coral.compute.call_overhead_us / 1000


def test_segment_faster_than_call_overhead_runs_on_host():
    coral = preset("coral-usb")
    single, many = (estimate(SMALL_CNN, coral, batch=n).report() for n in (1, 64))
    assert [layer.on_host for layer in single.layers[:3]] == [True, True, False]
    assert single.layers[0].latency_ms < coral.compute.call_overhead_us / 1000
    assert [layer.on_host for layer in many.layers[:3]] == [False, True, False]


def test_ensemble_incurs_call_overhead_per_member():
    member, coral = build_gemm_layers(8, 8, 8), preset("coral-usb")
    both = estimate(Layers.from_networks([member, member]), coral)
    assert both.latency_ms == pytest.approx(2 * estimate(member, coral).latency_ms)


@pytest.mark.parametrize("arguments", [{"batch": 0}, {"batch": 10**9}, {"dataflow": "rs"}])
def test_invalid_argument_is_rejected(arguments):
    with pytest.raises(InvalidInputError, match=next(iter(arguments))):
        estimate(SMALL_CNN, build_accelerator(), **arguments)
