"""Appends computations to an ONNX graph."""

from typing import Any, Final

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray

from rangeline.shared.chips import Floats

_PREFIX: Final = "familiarity/"


class GraphExtender:
    """Appends nodes and constants to a serialised ONNX graph."""

    def __init__(self, graph: bytes) -> None:
        self._model = onnx.load_model_from_string(graph)
        self._graph = self._model.graph
        self._opset = next(opset.version for opset in self._model.opset_import if not opset.domain)
        self.input_name: str = self._graph.input[0].name

    def add_node(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Append a node and return its output name. Arrays in `inputs` become constants."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = f"{_PREFIX}{operator}_{len(self._graph.node)}"
        self._graph.node.append(
            onnx.helper.make_node(operator, names, [output], output, **attributes)
        )
        return output

    def add_reduction(self, operator: str, values: str, axis: int = 1) -> str:
        """Append a node that reduces `axis` of the tensor `values`, and return its output name."""
        if self._opset < 18:
            return self.add_node(operator, values, axes=[axis], keepdims=0)
        return self.add_node(operator, values, np.array([axis], np.int64), keepdims=0)

    def add_affine_map(self, values: str, matrix: Floats, offset: Floats) -> str:
        """Append `values` @ `matrix` + `offset`. `matrix` is stored as float16, cast on load."""
        stored_matrix = self._add_constant(matrix, np.float16)
        cast_matrix = self.add_node("Cast", stored_matrix, to=onnx.TensorProto.FLOAT)
        return self.add_node("Add", self.add_node("MatMul", values, cast_matrix), offset)

    def get_output_rank(self, name: str) -> int:
        [output] = [output for output in self._graph.output if output.name == name]
        return len(output.type.tensor_type.shape.dim)

    def serialize_with_scores(self, **tensor_by_output: str) -> bytes:
        """Expose each tensor as an output of shape (batch,), and serialise the model."""
        for output, tensor in tensor_by_output.items():
            self._graph.node.append(onnx.helper.make_node("Identity", [tensor], [output]))
            self._graph.output.append(
                onnx.helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, ["batch"])
            )
        graph: bytes = self._model.SerializeToString()
        return graph

    def _add_constant(self, values: NDArray[Any], float_type: DTypeLike = np.float32) -> str:
        """Add `values` as an initializer, with floats as `float_type`, and return its name."""
        name = f"{_PREFIX}constant_{len(self._graph.initializer)}"
        converted = values.astype(float_type) if values.dtype.kind == "f" else values
        self._graph.initializer.append(onnx.numpy_helper.from_array(converted, name))
        return name
