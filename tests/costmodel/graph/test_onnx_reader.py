import contextlib

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from rangeline.costmodel import InputSize, estimate, onnx_layers, preset, remove_weights
from rangeline.costmodel.graph.operators import OPERATORS
from rangeline.shared.errors import InvalidInputError, NotFoundError
from support.cost_cases import build_gemm_graph, build_graph, build_node

IMAGE = {"x": (1, 8, 10, 10)}


@pytest.mark.parametrize(
    ("operator_node", "inputs", "weights", "macs"),
    [
        (build_node("Conv", "x w"), IMAGE, {"w": (4, 8, 3, 3)}, 8 * 8 * 4 * 72),
        (build_node("Conv", "x w", group=2), IMAGE, {"w": (4, 4, 3, 3)}, 8 * 8 * 4 * 36),
        (build_node("Conv", "x w", group=8), IMAGE, {"w": (8, 1, 3, 3)}, 8 * 8 * 8 * 9),
        (build_node("Conv", "x w", dilations=[2, 2]), IMAGE, {"w": (4, 8, 3, 3)}, 6 * 6 * 4 * 72),
        (
            build_node("ConvTranspose", "x w", strides=[2, 2]),
            IMAGE,
            {"w": (8, 3, 2, 2)},
            100 * 8 * 12,
        ),
        (build_node("Gemm", "x w", transA=1, transB=1), {"x": (5, 3)}, {"w": (7, 5)}, 3 * 5 * 7),
        (build_node("MatMul", "x w"), {"x": (2, 3, 5)}, {"w": (5,)}, 2 * 3 * 5),
        (build_node("MatMul", "w x"), {"x": (2, 5, 7)}, {"w": (3, 5)}, 2 * 3 * 5 * 7),
        (build_node("MatMul", "x z"), {"x": (2, 1, 3, 5), "z": (4, 5, 7)}, {}, 8 * 3 * 5 * 7),
        (
            build_node("Einsum", "x z", equation="hqd,hkd->hqk"),
            {"x": (2, 3, 5), "z": (2, 7, 5)},
            {},
            210,
        ),
        (
            build_node("Einsum", "x w", equation="...i,io->...o"),
            {"x": (2, 3, 5)},
            {"w": (5, 7)},
            210,
        ),
        (
            build_node("Attention", "x z z"),
            {"x": (1, 2, 3, 8), "z": (1, 2, 5, 8)},
            {},
            2 * 2 * 3 * 5 * 8,
        ),
        (
            build_node("Attention", "x x x", q_num_heads=2, kv_num_heads=2),
            {"x": (1, 3, 16)},
            {},
            2 * 3 * 3 * 16,
        ),
        (
            build_node("LSTM", "x w r", hidden_size=4, direction="bidirectional"),
            {"x": (6, 1, 3)},
            {"w": (2, 16, 3), "r": (2, 16, 4)},
            2 * 6 * 16 * (3 + 4),
        ),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_macs_match_manual_calculation(operator_node, inputs, weights, macs):
    assert onnx_layers(build_graph([operator_node], inputs, weights)).macs == macs


def test_supported_operators_exist_in_onnx():
    assert {op for op in OPERATORS if not onnx.defs.has(op)} == set()


def test_batch_norm_folds_into_convolution_and_gate_fuses_to_swish():
    nodes = [
        build_node("Conv", "x w", "c"),
        build_node("BatchNormalization", "c s s s s", "n"),
        build_node("Sigmoid", "n", "g"),
        build_node("Mul", "n g", "a"),
        build_node("BatchNormalization", "a s s s s"),
    ]
    rows = onnx_layers(build_graph(nodes, IMAGE, {"w": (4, 8, 1, 1), "s": (4,)})).rows
    assert [(row.op, row.fused, row.operations) for row in rows[1:]] == [
        ("BatchNormalization", True, 0),
        ("Swish", True, 5 * 400),
        ("BatchNormalization", False, 2 * 400),
    ]


def test_shared_weights_are_counted_once():
    nodes = [
        build_node("MatMul", "x w", "a"),
        build_node("Transpose", "w", "t"),
        build_node("MatMul", "a t"),
    ]
    assert onnx_layers(build_graph(nodes, {"x": (1, 20)}, {"w": (20, 30)})).weights == 600


def test_computed_shapes_follow_the_sequence_length():
    nodes = [
        build_node("Shape", "x", "length", start=1, end=2),
        build_node("Div", "length two", "half"),
        build_node("Concat", "half rest", "shape", axis=0),
        build_node("Reshape", "x shape", "pairs"),
        build_node("MatMul", "pairs w"),
    ]
    weights = {"two": np.array([2]), "rest": np.array([-1]), "w": (8, 3)}
    data = build_graph(nodes, {"x": ("batch", "length", 4)}, weights)
    assert onnx_layers(data, InputSize(sequence_length=200)).macs == 100 * 8 * 3
    with pytest.raises(InvalidInputError, match="`sequence_length`"):
        onnx_layers(data)


def test_static_branch_is_resolved_and_data_dependent_branch_is_rejected():
    def build_branch_graph(measure):
        result = [helper.make_empty_tensor_value_info("r")]
        then, otherwise = (
            helper.make_graph([build_node(op, "x", "r")], op, [], result) for op in ("Relu", "Tanh")
        )
        test = [
            build_node(measure, "x", "n"),
            build_node("Cast", "n", "c", to=onnx.TensorProto.BOOL),
        ]
        branch = build_node("If", "c", "b", then_branch=then, else_branch=otherwise)
        return build_graph([*test, branch, build_node("Abs", "b")], IMAGE)

    assert [row.op for row in onnx_layers(build_branch_graph("Size")).rows] == ["Relu", "Abs"]
    with pytest.raises(InvalidInputError, match=r"If .*depends on the data"):
        onnx_layers(build_branch_graph("ReduceMax"))


def test_remove_weights_preserves_layers():
    data = build_graph(
        [build_node("MatMul", "x w")], {"x": (1, 300)}, {"w": np.ones((300, 300), "f4")}
    )
    assert len(small := remove_weights(data)) < 200
    assert onnx_layers(small).rows == onnx_layers(data).rows


def test_external_data_is_never_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shape.bin").write_bytes(np.array([8, 100]).tobytes())
    shape = onnx.TensorProto(name="s", dims=[2], data_type=onnx.TensorProto.INT64, data_location=1)
    shape.external_data.add(key="location", value="shape.bin")
    nodes = [build_node("Constant", "", "s", value=shape), build_node("Reshape", "x s")]
    with pytest.raises(InvalidInputError, match="outside the file"):
        onnx_layers(build_graph(nodes, IMAGE))


def build_nested_functions(depth):
    def build_calls(level):
        op, domain = (f"f{level}", "own") if level else ("Relu", "")
        return [build_node(op, "x", "h", domain=domain), build_node(op, "h", domain=domain)]

    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("own", 1)]
    functions = [
        helper.make_function("own", f"f{n + 1}", ["x"], ["y"], build_calls(n), opsets)
        for n in range(depth)
    ]
    return build_graph(build_calls(depth), IMAGE, functions=functions)


def test_local_functions_are_inlined():
    assert [row.op for row in onnx_layers(build_nested_functions(2)).rows] == ["Relu"] * 8


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no ONNX graph"),
        (b"not a graph", "not an ONNX graph"),
        (build_gemm_graph(2, 3, 4)[:40], "truncated"),
        (build_graph([build_node("Det", "x")], IMAGE), "does not support the operator Det"),
        (build_graph([build_node("Relu", "x", domain="own")], IMAGE), "operator own.Relu"),
        (build_graph([build_node("Relu", "y")], IMAGE), "no earlier node"),
        (build_graph([build_node("Identity", "x")], IMAGE), "computes nothing"),
        (build_graph([build_node("MatMul", "x w")], IMAGE, {"w": (3, 3)}), r"MatMul_0.*\(3, 3\)"),
        (build_graph([build_node("Conv", "x w")], IMAGE, {"w": (4, 7, 3, 3)}), r"\(4, 7, 3, 3\)"),
        (
            build_graph([build_node("Conv", "x w", strides=[0, 0])], IMAGE, {"w": (4, 8, 3, 3)}),
            "strides",
        ),
        (
            build_graph([build_node("Conv", "x w")], IMAGE, {"w": (4, 8, 30, 30)}),
            "negative|invalid input shapes",
        ),
        (
            build_graph([build_node("Conv", "x w")], IMAGE, {"w": (4, 8, 11, 11)}),
            "empty|invalid input shapes",
        ),
        (
            build_graph([build_node("Reshape", "x s")], IMAGE, {"s": np.array([3, 3])}),
            "cannot reshape|invalid input shapes",
        ),
        (build_gemm_graph(10**6, 10**6, 1), "multiply to over"),
        (build_gemm_graph(10**5, 10**5, 10**5), "MACs"),
        (build_nested_functions(40), "at most 50,000 nodes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_graph_is_rejected_with_cause(data, message):
    with pytest.raises(InvalidInputError, match=message):
        onnx_layers(data)


def test_missing_file_error_names_the_path(tmp_path):
    with pytest.raises(NotFoundError, match=r"none\.onnx"):
        onnx_layers(tmp_path / "none.onnx")


SMALL_NETWORK = build_graph(
    [
        build_node("Conv", "x w", "c", strides=[2, 2]),
        build_node("MaxPool", "c", kernel_shape=[2, 2]),
    ],
    IMAGE,
    {"w": (4, 8, 3, 3)},
)


@given(st.integers(0, len(SMALL_NETWORK) - 1))
def test_corrupted_byte_gives_estimate_or_invalid_input_error(position):
    for byte in (0, 1, 9, 127, 255):
        damaged = SMALL_NETWORK[:position] + bytes([byte]) + SMALL_NETWORK[position + 1 :]
        with contextlib.suppress(InvalidInputError):
            assert estimate(onnx_layers(damaged), preset("coral-usb")).latency_ms > 0
