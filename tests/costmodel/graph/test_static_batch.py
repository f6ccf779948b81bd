import numpy as np
import pytest

from rangeline.costmodel import onnx_layers
from rangeline.shared.errors import InvalidInputError
from support.cost_cases import build_graph, build_node


def build_cnn(batch_size):
    nodes = [
        build_node("Conv", "x w", "a"),
        build_node("Relu", "a", "b"),
        build_node("Reshape", "b shape", "c"),
        build_node("Gemm", "c dense"),
    ]
    weights = {"w": (4, 1, 3, 3), "shape": np.array([batch_size, 256]), "dense": (256, 3)}
    return build_graph(nodes, {"x": (batch_size, 1, 10, 10)}, weights)


def build_mlp(batch_size):
    nodes = [
        build_node("Gemm", "x w", "a"),
        build_node("Relu", "a", "b"),
        build_node("Gemm", "b v"),
    ]
    return build_graph(nodes, {"x": (batch_size, 16)}, {"w": (16, 5), "v": (5, 3)})


def build_attention(batch_size):
    nodes = [
        build_node("MatMul", "table projection", "bias"),
        build_node("Transpose", "x", "t", perm=[0, 2, 1]),
        build_node("MatMul", "x t", "scores"),
        build_node("Softmax", "scores", "p"),
        build_node("MatMul", "p x"),
    ]
    return build_graph(nodes, {"x": (batch_size, 6, 4)}, {"table": (3, 5), "projection": (5, 7)})


def build_lstm(batch_size):
    nodes = [
        build_node("Transpose", "x", "t", perm=[1, 0, 2]),
        build_node("LSTM", "t w r", hidden_size=4),
    ]
    return build_graph(nodes, {"x": (batch_size, 6, 3)}, {"w": (1, 16, 3), "r": (1, 16, 4)})


@pytest.mark.parametrize("batch_size", [6, 8])
@pytest.mark.parametrize("build_case", [build_cnn, build_mlp, build_attention, build_lstm])
def test_static_batch_gives_the_layers_of_one_input(build_case, batch_size):
    actual, expected = onnx_layers(build_case(batch_size)), onnx_layers(build_case(1))
    assert (actual.rows, actual.input_shapes) == (expected.rows, expected.input_shapes)


def test_sequence_major_input_is_not_treated_as_a_batch():
    nodes = [build_node("LSTM", "x w r", "h", hidden_size=4), build_node("Relu", "h")]
    data = build_graph(nodes, {"x": (6, 1, 3)}, {"w": (1, 16, 3), "r": (1, 16, 4)})
    assert onnx_layers(data).macs == 6 * 16 * (3 + 4)


def test_image_without_a_batch_axis_is_not_divided():
    nodes = [
        build_node("Reshape", "x shape", "a"),
        build_node("Gemm", "a w", "b"),
        build_node("Relu", "b"),
    ]
    data = build_graph(nodes, {"x": (4, 4)}, {"shape": np.array([1, 16]), "w": (16, 3)})
    assert onnx_layers(data).macs == 16 * 3


def test_graph_that_mixes_batch_entries_is_rejected():
    nodes = [build_node("Transpose", "x", "t"), build_node("MatMul", "x t")]
    with pytest.raises(InvalidInputError, match=r"\(8, 4\).*MatMul.*batch of 8.*size 1"):
        onnx_layers(build_graph(nodes, {"x": (8, 4)}))
