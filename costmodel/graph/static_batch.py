"""Converts the layers of a graph exported with a fixed batch size into those of one input.

The graph is read at its own batch size and each layer is then divided by it, so constants that
contain the batch size, such as the target shape of a `Reshape`, need no rewriting.
"""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from rangeline.costmodel.graph.layers import Layer, Layers, Shape
from rangeline.costmodel.graph.nodes import Node
from rangeline.shared.errors import InvalidInputError


def remove_static_batch(
    layers: Layers, nodes: Sequence[Node], output_shapes: Sequence[Shape]
) -> Layers:
    """Return `layers` for one input, where axis 0 of the graph's first input is a batch axis.

    `nodes` are those that `layers` were lowered from. Axis 0 is not a batch axis, and `layers` is
    returned unchanged, in a graph that is a single GEMM, has a sequence-major input, or reduces
    that axis. Raises `InvalidInputError` if the axis reaches the outputs but a layer mixes its
    entries.
    """
    shape = layers.input_shapes[0] if layers.input_shapes else ()
    if len(shape) < 2 or shape[0] == 1 or _is_single_gemm(layers, nodes):
        return layers
    if _is_sequence_major(layers, shape):
        return layers
    batch_size = shape[0]
    if any(math.prod(output_shape) % batch_size for output_shape in output_shapes):
        return layers
    independent_names = _find_input_independent_nodes(nodes)
    batched_rows = [row for row in layers.rows if row.name not in independent_names]
    if mixing_rows := [row for row in batched_rows if not _is_divisible(row, batch_size)]:
        if not any(batch_size in output_shape for output_shape in output_shapes):
            return layers
        raise InvalidInputError(
            f"the input has shape {shape}, but {mixing_rows[0].op} {mixing_rows[0].name!r} does "
            f"not process a batch of {batch_size} independent inputs. Export the graph with a "
            "leading batch axis that is dynamic or has size 1."
        )
    return Layers(
        rows=tuple(
            row if row.name in independent_names else _divide_layer(row, batch_size)
            for row in layers.rows
        ),
        input_shapes=tuple(
            (1, *input_shape[1:]) if input_shape[:1] == (batch_size,) else input_shape
            for input_shape in layers.input_shapes
        ),
    )


def _is_single_gemm(layers: Layers, nodes: Sequence[Node]) -> bool:
    """Return whether the graph is one matrix operator, whose leading axis is a GEMM dimension."""
    return len(nodes) == 1 and layers.macs > 0 and "Conv" not in nodes[0].op


def _is_sequence_major(layers: Layers, shape: Shape) -> bool:
    """Return whether `shape` is (step, 1, feature), with recurrence or attention over axis 0."""
    if len(shape) != 3 or shape[1] != 1:
        return False
    return any(
        row.steps == shape[0] or (row.computed_filter and row.m == shape[0]) for row in layers.rows
    )


def _find_input_independent_nodes(nodes: Sequence[Node]) -> set[str]:
    """Return the names of the nodes that compute on weights only, once per batch."""
    node_names: set[str] = set()
    value_names: set[str] = set()
    for node in nodes:
        if all(value.constant or value.name in value_names for value in node.inputs):
            node_names.add(node.name)
            value_names.update(value.name for value in node.outputs)
    return node_names


def _get_batch_field(layer: Layer) -> str:
    """Return the name of the field of `layer` that is proportional to the batch size."""
    if layer.kind != "product":
        return "outputs"
    return "groups" if layer.computed_filter else "m"


def _is_divisible(layer: Layer, batch_size: int) -> bool:
    return bool(getattr(layer, _get_batch_field(layer)) % batch_size == 0)


def _divide_layer(layer: Layer, batch_size: int) -> Layer:
    fields = {"inputs", "outputs", "operations", _get_batch_field(layer)}
    sizes = {field: math.ceil(getattr(layer, field) / batch_size) for field in fields}
    return replace(layer, **sizes)
