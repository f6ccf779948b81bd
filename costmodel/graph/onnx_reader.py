"""Infers the shape of every tensor in an ONNX graph, without reading its weights.

ONNX's whole-graph shape inference stops at computed shapes, which are common in exports with a
dynamic sequence length. This module infers one node at a time and folds small constants.
"""

import math
from collections.abc import Iterable
from typing import Any, Final

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from rangeline.costmodel.graph.layers import InputSize, Layers, Shape
from rangeline.costmodel.graph.lowering import lower_graph
from rangeline.costmodel.graph.nodes import Node, Value
from rangeline.costmodel.graph.operators import FILTER_POSITIONS, OPERATORS, VECTOR_OPERATORS, VIEWS
from rangeline.costmodel.graph.static_batch import remove_static_batch
from rangeline.shared.errors import InvalidInputError, RangelineError, prefix_errors

MAX_NODES: Final = 50_000
MAX_TENSOR_ELEMENTS: Final = 10**11

_MAX_EVALUATED_ELEMENTS: Final = 64
_SUPPORTED_OPERATORS: Final = OPERATORS | {"Constant", "Shape", "Size", "If"}
_EVALUATED_OPERATORS: Final = VIEWS | {
    "Constant",
    *(op for op, work in VECTOR_OPERATORS.items() if work.kind in ("elementwise", "movement")),
    *("Clip", "ReduceProd", "ReduceSum", "ReduceMax", "ReduceMin"),
}


def read_graph(data: bytes, size: InputSize, *, keep_batch: bool = False) -> Layers:
    """Return the layers of the serialized ONNX model `data`, with its inputs resized to `size`.

    The layers are those of one input, unless `keep_batch` retains a fixed batch size.
    """
    model = _parse_model(data)
    try:
        graph = _expand_functions(model).graph
        inference = _ShapeInference(model, size)
        inference.visit_graph(graph)
        layers = lower_graph(inference.nodes, inference.input_shapes)
        if keep_batch:
            return layers
        return remove_static_batch(layers, inference.nodes, inference.get_output_shapes(graph))
    except RangelineError:
        raise
    except Exception as error:  # ONNX reports a malformed graph with many kinds of exception
        raise InvalidInputError(f"is not a valid ONNX graph ({error!s:.300}).") from None


def remove_weight_values(data: bytes) -> bytes:
    """Return the serialized ONNX model `data` without the values of its large constants."""
    model = _parse_model(data)
    constants = (attribute.t for node in model.graph.node for attribute in node.attribute)
    for tensor in (*model.graph.initializer, *constants):
        if not _is_small(tuple(tensor.dims)):
            tensor.CopyFrom(
                onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            )
    stripped: bytes = model.SerializeToString()
    return stripped


def _parse_model(data: bytes) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise InvalidInputError("is not an ONNX graph, or is truncated. Export it again.") from None
    if not model.graph.node:
        raise InvalidInputError("holds no ONNX graph. Export it again.")
    return model


def _expand_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` with its local functions inlined, after validating its operators.

    Nodes are counted first, because a few nested functions can expand to billions of nodes.
    """
    bodies = {(function.domain, function.name): function.node for function in model.functions}
    pending, count = [model.graph.node], 0
    while pending:
        nodes = pending.pop()
        count += len(nodes)
        if count > MAX_NODES:
            raise InvalidInputError(f"a graph may have at most {MAX_NODES:,} nodes.")
        _validate_operators(node for node in nodes if (node.domain, node.op_type) not in bodies)
        pending += [bodies[key] for node in nodes if (key := (node.domain, node.op_type)) in bodies]
        pending += [a.g.node for node in nodes for a in node.attribute if a.HasField("g")]
    return onnx.inliner.inline_local_functions(model) if bodies else model


def _validate_operators(nodes: Iterable[onnx.NodeProto]) -> None:
    """Raise `InvalidInputError` if any of `nodes` has an unsupported operator."""
    names = {n.op_type if n.domain in ("", "ai.onnx") else f"{n.domain}.{n.op_type}" for n in nodes}
    if unknown := sorted(map(str, names - _SUPPORTED_OPERATORS)):
        raise InvalidInputError(
            f"the cost model does not support the operator {', '.join(unknown):.300}. Export the "
            "network without it, or cost the parts before and after it."
        )


class _ShapeInference:
    """Propagates shapes through a graph, collecting its non-constant, non-view `nodes`."""

    def __init__(self, model: onnx.ModelProto, size: InputSize) -> None:
        self.nodes: list[Node] = []
        self.input_shapes: list[Shape] = []
        self._opset = next(
            (o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0
        )
        self._values: dict[str, Value] = {}
        self._types: dict[str, onnx.TypeProto] = {}
        self._data: dict[str, onnx.TensorProto] = {}
        weights = {tensor.name for tensor in model.graph.initializer}
        for graph_input in model.graph.input:
            if graph_input.name not in weights:
                self.input_shapes.append(shape := _resolve_input_shape(graph_input, size))
                self._register_value(
                    Value(graph_input.name, shape), graph_input.type.tensor_type.elem_type
                )

    def visit_graph(self, graph: onnx.GraphProto) -> None:
        """Define the initializers of `graph`, then visit its nodes in order."""
        for tensor in graph.initializer:
            self._register_value(
                Value(tensor.name, tuple(tensor.dims), constant=True), tensor.data_type
            )
            if _is_small(tuple(tensor.dims)) and not tensor.external_data:
                self._data[tensor.name] = tensor
        for index, node in enumerate(graph.node):
            name = str(node.name or f"{node.op_type}_{index}")[:200]
            with prefix_errors(f"{node.op_type} {name!r}"):
                if node.op_type == "If":
                    self._visit_branch(node)
                else:
                    self._visit_node(node, name)

    def get_output_shapes(self, graph: onnx.GraphProto) -> list[Shape]:
        """Return the inferred shapes of the outputs of `graph` that are not constant."""
        values = (self._values.get(output.name) for output in graph.output)
        return [value.shape for value in values if value and not value.constant]

    def _visit_branch(self, node: onnx.NodeProto) -> None:
        """Visit the branch of the `If` node that its condition selects, which must be constant.

        Exporters emit such branches on shapes, for example for `squeeze`.
        """
        if (condition := self._data.get(node.input[0])) is None:
            raise InvalidInputError("the condition depends on the data, so the cost is not static.")
        is_true = numpy_helper.to_array(condition).item()
        self.visit_graph(
            branch := _read_attributes(node)["then_branch" if is_true else "else_branch"]
        )
        for inner, outer in zip(branch.output, node.output, strict=True):
            self._visit_node(helper.make_node("Identity", [inner.name], [outer]), outer)

    def _visit_node(self, node: onnx.NodeProto, name: str) -> None:
        """Define the outputs of `node`, then fold it if it is constant or else append it."""
        operands = [operand for operand in node.input if operand]
        if missing := [operand for operand in operands if operand not in self._values]:
            raise InvalidInputError(f"no earlier node produces its input {missing[0]!r:.80}.")
        inputs = tuple(self._values[operand] for operand in operands)
        inferred = self._infer_outputs(node, operands)
        op = node.op_type
        constant = op in ("Shape", "Size") or all(value.constant for value in inputs)
        constant &= op not in FILTER_POSITIONS
        outputs = []
        for output in filter(None, node.output):
            shape = _get_static_shape(inferred.get(output))
            if op in VIEWS and math.prod(shape) != inputs[0].size:
                raise InvalidInputError(f"cannot reshape {inputs[0].shape} to {shape}.")
            is_view = op in VIEWS or (constant and op == "Transpose")
            outputs.append(Value(inputs[0].name if is_view else output, shape, constant))
            self._register_value(outputs[-1], inferred[output].tensor_type.elem_type, output)
        if constant and all(_is_small(value.shape) for value in outputs):
            self._evaluate_constant(node, operands)
        elif not constant and op not in VIEWS:
            self.nodes.append(
                Node(
                    name=name,
                    op=op,
                    inputs=inputs,
                    outputs=tuple(outputs),
                    attributes=_read_attributes(node),
                )
            )

    def _register_value(self, value: Value, element_type: int, name: str | None = None) -> None:
        """Validate the shape of `value` and register it as `name`."""
        if min(value.shape, default=0) < 0 or value.size > MAX_TENSOR_ELEMENTS:
            raise InvalidInputError(
                f"a tensor has shape {value.shape}. Dimensions cannot be negative or "
                f"multiply to over {MAX_TENSOR_ELEMENTS:.0e}: check the input size."
            )
        self._values[name or value.name] = value
        self._types[name or value.name] = helper.make_tensor_type_proto(element_type, value.shape)

    def _infer_outputs(
        self, node: onnx.NodeProto, operands: list[str]
    ) -> dict[str, onnx.TypeProto]:
        """Return the output types of `node` by name, given the names of its `operands`."""
        if min(_read_attributes(node).get("strides", [1]), default=1) < 1:
            raise InvalidInputError("strides must be positive.")
        try:
            return onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self._opset),
                node,
                {"": onnx.TypeProto()} | {name: self._types[name] for name in operands},
                {name: self._data[name] for name in operands if name in self._data},
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            shapes = ", ".join(str(self._values[name].shape) for name in operands[:4])
            raise InvalidInputError(f"invalid input shapes {shapes} ({error!s:.200}).") from None

    def _evaluate_constant(self, node: onnx.NodeProto, operands: list[str]) -> None:
        """Compute and store the outputs of the constant `node`, which later shapes may use."""
        if any(a.t.external_data or a.HasField("sparse_tensor") for a in node.attribute):
            return  # a graph must not make this process open a file
        attributes = _read_attributes(node)
        results: list[NDArray[Any]]
        if node.op_type == "Shape":
            shape = self._values[operands[0]].shape[attributes.get("start") : attributes.get("end")]
            results = [np.array(shape, np.int64)]
        elif node.op_type == "Size":
            results = [np.array(self._values[operands[0]].size, np.int64)]
        elif node.op_type == "Constant" and "value" in attributes:
            results = [numpy_helper.to_array(attributes["value"])]
        elif node.op_type in _EVALUATED_OPERATORS and all(name in self._data for name in operands):
            from onnx.reference import ReferenceEvaluator  # slow to import, and often not needed

            feeds = {name: numpy_helper.to_array(self._data[name]) for name in operands}
            graph = helper.make_graph([node], "constant", [], [])
            with np.errstate(all="ignore"):
                evaluator = ReferenceEvaluator(graph, opsets={node.domain: self._opset})
                results = [*map(np.asarray, evaluator.run(list(node.output), feeds))]
        else:
            return
        for output, result in zip(node.output, results, strict=True):
            self._data[output] = numpy_helper.from_array(result, output)


def _is_small(shape: Shape) -> bool:
    """Return whether a constant of `shape` is small enough for constant folding."""
    return math.prod(shape) <= _MAX_EVALUATED_ELEMENTS


def _read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}


def _get_static_shape(inferred: onnx.TypeProto | None) -> Shape:
    """Return the shape of the tensor type `inferred`, or raise if any dimension is unknown."""
    if inferred is not None and inferred.tensor_type.HasField("shape"):
        axes = inferred.tensor_type.shape.dim
        if all(axis.HasField("dim_value") for axis in axes):
            return tuple(axis.dim_value for axis in axes)
    raise InvalidInputError(
        "the output shape depends on the data, or on a tensor stored outside the file. "
        "Export the graph with fixed shapes."
    )


def _resolve_input_shape(graph_input: onnx.ValueInfoProto, size: InputSize) -> Shape:
    """Return the static shape of `graph_input` resized to `size`. A dynamic axis 0 becomes 1."""
    axes = [axis.dim_value for axis in graph_input.type.tensor_type.shape.dim]
    shape = size.resize_shape(tuple(n if axis or n > 0 else 1 for axis, n in enumerate(axes)))
    if not graph_input.type.tensor_type.HasField("shape") or min(shape, default=1) < 1:
        option = {3: "Set `sequence_length`, or export", 4: "Set `input_size`, or export"}
        raise InvalidInputError(
            f"input {graph_input.name!r:.80} has a dynamic axis. "
            f"{option.get(len(shape), 'Export')} the graph with fixed sizes."
        )
    return shape
