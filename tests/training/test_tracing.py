import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from rangeline.costmodel import InputSize, estimate, onnx_layers, preset
from rangeline.shared.errors import InvalidInputError
from rangeline.training.architectures import ARCHITECTURES
from rangeline.training.export.onnx_export import export_graph
from rangeline.training.tracing import trace_architecture, trace_module
from support.cost_cases import REFERENCE_DIRECTORY, needs_reference

SMALLEST_OF_FAMILY = {
    row.family: row
    for row in sorted(ARCHITECTURES.values(), key=lambda row: -(row.paper_parameters or 0))
}


def load_benchmark(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / f"{name}.py"))


@pytest.mark.parametrize("family", SMALLEST_OF_FAMILY)
def test_macs_match_pytorch_and_shipped_trace_is_current(family):
    assert load_benchmark("zoo_macs")["find_problems"](SMALLEST_OF_FAMILY[family]) == []


@pytest.mark.parametrize(
    "name", ["rlat", "rlat-paper", "sarnet", "lstm", "gru", "tcn", "gmlp", "mobilenet-v3-small"]
)
def test_exported_graph_cost_matches_traced_architecture(name):
    row = ARCHITECTURES[name]
    graph = export_graph(row.build_network(10), row.preprocessor.input_shape)
    size = InputSize(sequence_length=20)
    exported, traced = onnx_layers(graph, size), trace_architecture(row, size)
    assert exported.macs == traced.macs
    latencies_ms = [
        estimate(layers, preset("paper-tpu")).latency_ms for layers in (exported, traced)
    ]
    assert latencies_ms[0] == pytest.approx(latencies_ms[1], rel=0.15)


def test_an_architecture_too_large_for_memory_is_traced():
    with torch.device("meta"):
        large_module = nn.Linear(500_000, 500_000, bias=False)
    assert trace_module(large_module, (1, 500_000)).weights == 500_000**2


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (1, 5, 16)),
        (nn.LSTM(3, 4, 2, bidirectional=True), (6, 2, 3)),
        (nn.Sequential(nn.Conv1d(4, 6, 3, dilation=2, groups=2), nn.MaxPool1d(2)), (1, 4, 20)),
        (
            nn.Sequential(nn.ConvTranspose2d(4, 6, 2, 2), nn.GroupNorm(2, 6), nn.Mish()),
            (1, 4, 5, 5),
        ),
    ],
    ids=["transformer", "lstm", "dilated", "transposed"],
)
def test_tracing_leaves_module_weights_and_mode_unchanged(module, shape):
    macs = trace_module(module, shape).macs
    assert module.training
    assert all(parameter.is_cpu for parameter in module.parameters())
    assert macs == load_benchmark("zoo_macs")["count_macs"](module.to("meta"), shape)


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_in_place_write_to_constant_is_traced():
    def shift_right(x):
        shifted = x.new_zeros(x.shape)
        shifted[:, 1:] = x[:, :-1]
        return shifted.relu()

    assert trace_module(FunctionModule(shift_right), (1, 9)).rows[-1].op == "Relu"


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (FunctionModule(torch.fft.fft), "does not support the operator aten._fft"),
        (nn.Linear(3, 3), r"\(1, 8\)"),
    ],
)
def test_untraceable_module_error_names_the_cause(module, message):
    with pytest.raises(InvalidInputError, match=message):
        trace_module(module, (1, 8))


@needs_reference
def test_coral_latency_is_accurate_under_leave_one_out():
    fit = load_benchmark("coral_fit")
    measurements = fit["read_measurements"](REFERENCE_DIRECTORY / "edgetpu_measured_latency.csv")
    median_error, within_30, rank = fit["score_predictions"](
        fit["predict_held_out"](measurements), measurements
    )
    assert median_error <= 0.15
    assert within_30 >= 0.8
    assert rank >= 0.95
    for device in fit["DEVICES"].values():
        refitted = fit["apply_constants"](device, fit["fit_constants"](device, measurements))
        for measurement in measurements:
            shipped_ms = estimate(measurement.layers, preset(device)).latency_ms
            assert shipped_ms == pytest.approx(
                estimate(measurement.layers, refitted).latency_ms, rel=0.02
            )
