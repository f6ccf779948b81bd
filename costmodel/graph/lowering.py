"""Lowers graph nodes to layers, applying the operator fusions common to inference compilers."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Final

from msgspec.structs import replace

from rangeline.costmodel.graph.gemm import lower_gemm_node
from rangeline.costmodel.graph.layers import Layer, Layers, Shape
from rangeline.costmodel.graph.nodes import Node, Value
from rangeline.costmodel.graph.operators import FILTER_POSITIONS, VECTOR_OPERATORS
from rangeline.shared.errors import InvalidInputError, prefix_errors

MAX_MACS: Final = 10**14

_GATED_ACTIVATIONS: Final = {"Sigmoid": "Swish", "HardSigmoid": "HardSwish"}
_ROW_WISE_ACTIVATIONS: Final = frozenset({"Softmax", "LogSoftmax"})


def lower_graph(nodes: Sequence[Node], input_shapes: Iterable[Shape]) -> Layers:
    """Return the layers of `nodes`, for a graph whose inputs have `input_shapes`.

    `nodes` must be in execution order, without views or constant expressions. Raises
    `InvalidInputError` if a layer has an empty output, there is no layer, or the MAC count exceeds
    `MAX_MACS`.
    """
    nodes = _fuse_gated_activations(nodes)
    consumer_counts = Counter(value.name for node in nodes for value in node.inputs)
    producers: dict[str, Layer] = {}
    counted_weights: set[str] = set()
    rows: list[Layer] = []
    for node in nodes:
        if not node.outputs[0].size:
            if node.op in VECTOR_OPERATORS and VECTOR_OPERATORS[node.op].kind != "pooling":
                continue
            raise InvalidInputError(
                f"{node.op} {node.name!r} has an empty output. Increase the input size."
            )
        constants = {
            v.name: v.size for v in node.inputs if v.constant and v.name not in counted_weights
        }
        counted_weights.update(constants)
        data = [value for value in node.inputs if not value.constant]
        base_layer = Layer(
            name=node.name,
            op=node.op,
            kind="product",
            inputs=sum(value.size for value in data),
            outputs=sum(value.size for value in node.outputs),
            weights=sum(constants.values()),
        )
        if node.op in FILTER_POSITIONS:
            with prefix_errors(f"{node.op} {node.name!r}"):
                rows += lower_gemm_node(node, base_layer)
            producers[node.outputs[0].name] = rows[-1]
            continue
        is_only_consumer = len(data) == 1 and consumer_counts[data[0].name] == 1
        producer = producers.get(data[0].name) if is_only_consumer else None
        if producer and _can_fold_into(producer, node):
            rows.append(
                replace(_build_vector_layer(node, base_layer), operations=0, weights=0, fused=True)
            )
            producers[node.outputs[0].name] = producer
        else:
            layer = _build_vector_layer(node, base_layer)
            fused = layer.kind == "activation" and node.op not in _ROW_WISE_ACTIVATIONS
            rows.append(replace(layer, fused=fused and producer is not None))
            producers[node.outputs[0].name] = rows[-1]
    if not rows:
        raise InvalidInputError("the graph computes nothing from its inputs, so it has no cost.")
    rows[0] = replace(rows[0], first=True)
    layers = Layers(rows=tuple(rows), input_shapes=tuple(input_shapes))
    if layers.macs > MAX_MACS:
        raise InvalidInputError(f"the network has over {MAX_MACS:.0e} MACs. Check its input size.")
    return layers


def _build_vector_layer(node: Node, base_layer: Layer) -> Layer:
    """Return `base_layer` with the kind and the operation count of the non-GEMM `node`."""
    work = VECTOR_OPERATORS[node.op]
    elements = node.inputs[0].size if work.per_input else base_layer.outputs
    window = math.prod(node.attributes.get("kernel_shape", ()))
    # A slice or a gather reads only the selected elements.
    inputs = (
        min(base_layer.inputs, base_layer.outputs) if work.kind == "movement" else base_layer.inputs
    )
    operations = elements * window * work.operations
    return replace(base_layer, kind=work.kind, inputs=inputs, operations=operations)


def _can_fold_into(producer: Layer, node: Node) -> bool:
    """Return whether `node` is a per-channel scale or bias that folds into the GEMM `producer`."""
    if producer.kind != "product" or producer.computed_filter:
        return False
    if node.op == "BatchNormalization":
        return True
    size = math.prod(value.size for value in node.inputs if value.constant)
    return node.op in ("Add", "Mul") and size in (1, producer.n * producer.groups)


def _fuse_gated_activations(nodes: Sequence[Node]) -> list[Node]:
    """Replace each `x * Sigmoid(x)` in `nodes` with Swish, and likewise for HardSwish."""
    consumer_counts = Counter(value.name for node in nodes for value in node.inputs)
    fused_nodes: dict[str, Node] = {}
    for node in nodes:
        for value, other in itertools.permutations(node.inputs, 2) if node.op == "Mul" else ():
            gate = fused_nodes.get(value.name)
            if gate and _is_gate_of(gate, other) and consumer_counts[value.name] == 1:
                del fused_nodes[value.name]
                node = Node(
                    name=node.name,
                    op=_GATED_ACTIVATIONS[gate.op],
                    inputs=(other,),
                    outputs=node.outputs,
                )
        fused_nodes[node.outputs[0].name] = node
    return list(fused_nodes.values())


def _is_gate_of(gate: Node, value: Value) -> bool:
    return gate.op in _GATED_ACTIVATIONS and gate.inputs[0].name == value.name
