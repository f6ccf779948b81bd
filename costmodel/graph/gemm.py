"""Lowers convolutions, attention and recurrent layers to general matrix multiplications (GEMMs)."""

import math
from collections.abc import Callable, Mapping
from typing import Final

from msgspec.structs import replace

from rangeline.costmodel.graph.layers import Layer
from rangeline.costmodel.graph.nodes import Node, Value
from rangeline.costmodel.graph.operators import FILTER_POSITIONS, GATE_OPERATIONS, VECTOR_OPERATORS
from rangeline.shared.errors import InvalidInputError


def lower_gemm_node(node: Node, base_layer: Layer) -> list[Layer]:
    """Return the layers of `node`, whose operator must be in `FILTER_POSITIONS`.

    `base_layer` provides the name and the input, output and weight element counts.
    """
    return _LOWERINGS[node.op](
        node, base_layer, node.inputs[0], node.inputs[FILTER_POSITIONS[node.op]]
    )


def _lower_convolution(node: Node, base_layer: Layer, image: Value, kernel: Value) -> list[Layer]:
    """Lower a convolution by im2col, to one GEMM per group."""
    groups = node.attributes.get("group", 1)
    filters, depth, *window = kernel.shape
    if node.op == "ConvTranspose":  # every input pixel is scattered over a window
        _validate_operand_shapes(groups > 0 and image.shape[1] == filters, image, kernel)
        m, k, n = image.size // filters, filters // groups, depth * math.prod(window)
    else:
        _validate_operand_shapes(
            image.shape[1] == depth * groups and filters % groups == 0, image, kernel
        )
        m, k, n = node.outputs[0].size // filters, depth * math.prod(window), filters // groups
    return [replace(base_layer, m=m, k=k, n=n, groups=groups, computed_filter=not kernel.constant)]


def _lower_matmul(node: Node, base_layer: Layer, left: Value, right: Value) -> list[Layer]:
    """Lower a `Gemm` or a broadcasting `MatMul` of `left` and `right` to one GEMM layer."""
    m, k = (1, *left.shape)[-2:]
    right_k, n = right.shape[-2:] if len(right.shape) > 1 else (right.size, 1)
    if node.attributes.get("transA"):
        m, k = k, m
    if node.attributes.get("transB"):
        right_k, n = n, right_k
    _validate_operand_shapes(k == right_k, left, right)
    return [_build_gemm_layer(base_layer, left, right, m=m, k=k, n=n)]


def _lower_einsum(node: Node, base_layer: Layer, left: Value, right: Value) -> list[Layer]:
    """Lower a two-operand `Einsum` to one GEMM layer, whose k covers the contracted axes."""
    terms, arrow, result = node.attributes["equation"].replace(" ", "").partition("->")
    if len(node.inputs) != 2:
        raise InvalidInputError("only an Einsum of two operands can be costed. Split it in pairs.")

    def map_axis_sizes(term: str, value: Value) -> dict[str, int]:
        before, _, after = term.partition("...")
        tail = value.shape[len(value.shape) - len(after) :]
        return dict(zip(before, value.shape, strict=False)) | dict(zip(after, tail, strict=True))

    left_sizes, right_sizes = map(map_axis_sizes, terms.split(","), (left, right), strict=False)
    output_axes = set(result) if arrow else left_sizes.keys() ^ right_sizes.keys()
    m = math.prod(
        size for axis, size in left_sizes.items() if axis in output_axes and axis not in right_sizes
    )
    n = math.prod(
        size for axis, size in right_sizes.items() if axis in output_axes and axis not in left_sizes
    )
    k = math.prod(
        size for axis, size in (left_sizes | right_sizes).items() if axis not in output_axes
    )
    return [_build_gemm_layer(base_layer, left, right, m=m, k=k, n=n)]


def _build_gemm_layer(
    base_layer: Layer, left: Value, right: Value, *, m: int, k: int, n: int
) -> Layer:
    """Return `base_layer` as the GEMM of `left` (m, k) and `right` (k, n).

    Leading axes of the filter become groups; the other leading axes are folded into m.
    """
    if left.constant and not right.constant:  # the constant operand is the filter
        right, n = left, m
    groups = max(1, right.size // (k * n))
    m = base_layer.outputs // (groups * n)
    return replace(base_layer, m=m, k=k, n=n, groups=groups, computed_filter=not right.constant)


def _lower_attention(node: Node, base_layer: Layer, query: Value, key: Value) -> list[Layer]:
    """Lower `Attention` to the score GEMM, the softmax and the value GEMM, one group per head."""
    if len(node.outputs) > 2:
        raise InvalidInputError("attention with a cache of past keys cannot be costed.")
    heads_in_last_axis = node.attributes.get("q_num_heads", 1) if len(query.shape) == 3 else 1
    value, attended = node.inputs[2], node.outputs[0]
    heads = math.prod(query.shape[:-2]) * heads_in_last_axis
    queries, keys = query.shape[-2], key.shape[-2]
    scores = heads * queries * keys
    gemm = replace(base_layer, m=queries, groups=heads, weights=0, computed_filter=True)
    return [
        replace(
            gemm,
            name=f"{base_layer.name}/scores",
            k=query.shape[-1] // heads_in_last_axis,
            n=keys,
            inputs=query.size + key.size,
            outputs=scores,
        ),
        replace(
            base_layer,
            name=f"{base_layer.name}/softmax",
            kind="activation",
            operations=scores * (VECTOR_OPERATORS["Softmax"].operations + 1),
            inputs=scores,
            outputs=scores,
        ),
        replace(
            gemm,
            name=f"{base_layer.name}/values",
            k=keys,
            n=attended.shape[-1] // heads_in_last_axis,
            inputs=scores + value.size,
            outputs=attended.size,
        ),
    ]


def _lower_recurrence(
    node: Node, base_layer: Layer, sequence: Value, weights: Value
) -> list[Layer]:
    """Lower an LSTM, GRU or RNN to an input GEMM, a state GEMM and the gate activations.

    The input GEMM covers all time steps at once; the state GEMM runs once per step.
    """
    state_weights = node.inputs[2]
    directions, gates, hidden = state_weights.shape
    steps, batch, width = sequence.shape
    if node.attributes.get("layout"):
        steps, batch = batch, steps
    _validate_operand_shapes(width == weights.shape[-1], sequence, weights)
    gate_values, states = (directions * steps * batch * size for size in (gates, hidden))
    gemm = replace(base_layer, n=gates, groups=directions, outputs=gate_values)
    state_weight_count = min(base_layer.weights, state_weights.size)
    return [
        replace(
            gemm,
            name=f"{base_layer.name}/input",
            m=steps * batch,
            k=width,
            weights=base_layer.weights - state_weight_count,
        ),
        replace(
            gemm,
            name=f"{base_layer.name}/state",
            m=batch,
            k=hidden,
            steps=steps,
            inputs=states,
            weights=state_weight_count,
        ),
        replace(
            base_layer,
            name=f"{base_layer.name}/gates",
            kind="activation",
            operations=gate_values * GATE_OPERATIONS,
            inputs=gate_values,
            outputs=states,
            weights=0,
        ),
    ]


def _validate_operand_shapes(are_compatible: bool, left: Value, right: Value) -> None:
    if not are_compatible:
        raise InvalidInputError(f"operand shapes {left.shape} and {right.shape} are incompatible.")


_LOWERINGS: Final[Mapping[str, Callable[[Node, Layer, Value, Value], list[Layer]]]] = {
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv", "ConvTranspose"), _lower_convolution),
    **dict.fromkeys(("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"), _lower_matmul),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _lower_recurrence),
    "Einsum": _lower_einsum,
    "Attention": _lower_attention,
}
