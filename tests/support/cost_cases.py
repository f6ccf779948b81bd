"""Builders of small ONNX graphs and accelerators, and the location of the reference data."""

import os
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from rangeline.costmodel import onnx_layers, to_accelerator

REFERENCE_DIRECTORY = Path(
    os.environ.get("RANGELINE_TEST_COST", Path(__file__).parents[3] / "shared/cost")
)
needs_reference = pytest.mark.skipif(
    not REFERENCE_DIRECTORY.is_dir(), reason="set RANGELINE_TEST_COST"
)


def build_node(op, inputs, output="y", **attributes):
    return helper.make_node(op, inputs.split(), output.split(), **attributes)


def build_graph(nodes, inputs, weights=None, functions=()):
    """Return a serialized ONNX model. `inputs` and `weights` map names to shapes or arrays."""
    graph_inputs = [
        helper.make_tensor_value_info(k, TensorProto.FLOAT, v) for k, v in inputs.items()
    ]
    initializers = [
        numpy_helper.from_array(value, name)
        if isinstance(value, np.ndarray)
        else TensorProto(name=name, dims=value, data_type=TensorProto.FLOAT)
        for name, value in (weights or {}).items()
    ]
    result = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    body = helper.make_graph(nodes, "case", graph_inputs, [result], initializers)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("own", 1)]
    return helper.make_model(body, opset_imports=opsets, functions=functions).SerializeToString()


def build_gemm_graph(m, k, n):
    return build_graph([build_node("MatMul", "x w")], {"x": (m, k)}, {"w": (k, n)})


def build_gemm_layers(m, k, n):
    return onnx_layers(build_gemm_graph(m, k, n))


def build_accelerator(**tables):
    """Return the `paper-tpu` preset with `tables` as overrides."""
    return to_accelerator({"base": "paper-tpu", "name": "test"} | tables)
