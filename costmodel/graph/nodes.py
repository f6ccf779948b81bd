"""The graph with static shapes that both the ONNX reader and the PyTorch tracer produce."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rangeline.costmodel.graph.layers import Shape


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor in the graph. It is `constant` if it does not depend on the graph's input data."""

    name: str
    """A view of a tensor keeps the tensor's name."""
    shape: Shape
    constant: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, kw_only=True, slots=True)
class Node:
    """An operator, with its operands and attributes as ONNX defines them."""

    name: str
    op: str
    inputs: tuple[Value, ...]
    """The operands, excluding omitted optional ones."""
    outputs: tuple[Value, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
