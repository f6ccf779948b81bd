"""Records the operators that a module executes on meta tensors, which have shapes and no data."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rangeline.costmodel import (
    DEFAULT_SIZE,
    FILTER_POSITIONS,
    VIEWS,
    InputSize,
    Layers,
    Node,
    Value,
    lower_graph,
    resize_preprocessor,
)
from rangeline.shared.errors import InvalidInputError, prefix_errors
from rangeline.training.architectures import Architecture
from rangeline.training.tracing.operators import ONNX_NAMES, SHAPE_PRESERVING_OPERATORS

DEFAULT_CLASS_COUNT: Final = 10
"""The number of MSTAR classes, as in both reference papers."""


def trace_architecture(
    architecture: Architecture,
    size: InputSize = DEFAULT_SIZE,
    class_count: int = DEFAULT_CLASS_COUNT,
) -> Layers:
    """Return the layers of `architecture` for inputs of `size`, without allocating weights."""
    preprocessor = resize_preprocessor(architecture.preprocessor, size)
    with prefix_errors(architecture.name):
        with torch.device("meta"):
            network = dataclasses.replace(architecture, preprocessor=preprocessor).build_network(
                class_count
            )
        return trace_module(network, (1, *preprocessor.input_shape))


def trace_module(module: nn.Module, *input_shapes: Sequence[int]) -> Layers:
    """Return the layers that `module` executes in inference mode on inputs of `input_shapes`.

    The shapes include the batch axis. The module may be on any device, and is left unchanged.
    """
    modes = {submodule: submodule.training for submodule in module.modules()}
    tracer = _Tracer(module)
    inputs = [torch.empty(tuple(shape), device="meta") for shape in input_shapes]
    for index, tensor in enumerate(inputs):
        tracer.register_value(tensor, f"input_{index}")
    try:
        # Inference mode also keeps PyTorch from decomposing operators such as `lstm`.
        with torch.inference_mode(), tracer:
            module.eval()(*inputs)
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        shapes = ", ".join(str(tuple(shape)) for shape in input_shapes)
        raise InvalidInputError(f"cannot be traced on shape {shapes}: {error!s:.300}") from None
    finally:
        for submodule, training in modes.items():
            submodule.training = training
    return lower_graph(tracer.nodes, map(tuple, input_shapes))


class _Tracer(TorchDispatchMode):
    """A dispatch mode that appends each non-constant, non-view operator to `nodes`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Node] = []
        self._module_names = {
            id(p): name.rpartition(".")[0] for name, p in module.named_parameters()
        }
        self._values: dict[int, Value] = {}
        self._mutated_storages: dict[int, str] = {}
        self._retained_tensors: list[object] = []  # prevents the reuse of object ids

    def register_value(self, tensor: Tensor, name: str, *, constant: bool = False) -> Value:
        """Register `tensor` as the graph value `name`, and return that value."""
        self._retained_tensors.append(tensor)
        self._values[id(tensor)] = Value(name, tuple(tensor.shape), constant)
        return self._values[id(tensor)]

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__.removesuffix("_")
        op = ONNX_NAMES.get(name)
        if op is None:
            with self:
                if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if op in ("LSTM", "GRU", "RNN"):
            return self._trace_recurrence(op, *args)
        tensors = _collect_tensors((args, kwargs))
        inputs = [self._get_value(tensor) for tensor in tensors]
        reads_only_shapes = name.startswith("new_") or name.endswith("_like")
        is_constant = reads_only_shapes or all(value.constant for value in inputs)
        is_constant &= op not in FILTER_POSITIONS
        if op is None and not is_constant:
            raise InvalidInputError(f"the cost model does not support the operator aten.{name}.")

        result = _run_operator(function, name, args, kwargs)
        results = _collect_tensors(result)
        is_identity = op in ("Slice", "GlobalAveragePool") and results[0].shape == args[0].shape
        if op in VIEWS or is_identity or (is_constant and op == "Transpose"):
            self.register_value(results[0], inputs[0].name, constant=is_constant)
            return result
        outputs = [
            self.register_value(tensor, self._generate_name(), constant=is_constant)
            for tensor in results
        ]
        if op and not is_constant:
            if name in ("addmm", "baddbmm"):  # ONNX has the addend last
                inputs.append(inputs.pop(0))
            self._add_node(
                op, tensors, inputs, outputs, _extract_attributes(function, name, args, kwargs)
            )
            if function._schema.is_mutable:
                self._mutated_storages[_get_storage_id(args[0])] = outputs[0].name
        return result

    def _get_value(self, tensor: Tensor) -> Value:
        """Return the graph value of `tensor`. An unregistered tensor is a constant."""
        value = self._values.get(id(tensor)) or self.register_value(
            tensor, self._generate_name(), constant=True
        )
        if value.constant and (name := self._mutated_storages.get(_get_storage_id(tensor))):
            return Value(name, value.shape)  # data was written into it through a view
        return value

    def _generate_name(self) -> str:
        return str(len(self._retained_tensors))

    def _add_node(
        self,
        op: str,
        tensors: Sequence[Tensor],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        attributes: dict[str, Any],
    ) -> None:
        """Append a node, named after the submodule that owns one of `tensors` if there is one."""
        module_names = (self._module_names.get(id(tensor)) for tensor in tensors)
        name = next(filter(None, module_names), f"{op}_{len(self.nodes)}")
        self.nodes.append(
            Node(name=name, op=op, inputs=(*inputs,), outputs=(*outputs,), attributes=attributes)
        )

    def _trace_recurrence(
        self,
        op: str,
        sequence: Tensor,
        state: Any,
        weights: list[Tensor],
        _has_biases: bool,
        depth: int,
        _dropout: float,
        _training: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...]:
        """Append a node per stacked recurrent layer, with weights in ONNX's layout.

        The parameters follow `aten.lstm`. Returns meta tensors for the output and final states.
        """
        states = tree_leaves(state)
        if states[0].shape != states[-1].shape:
            raise InvalidInputError("the cost model does not support an LSTM with a projection.")
        directions, per_layer = 1 + bidirectional, len(weights) // depth
        shape = (*sequence.shape[:2], directions * states[0].shape[-1])
        value = self._get_value(sequence)
        for start in range(0, len(weights), per_layer):
            layer_weights = weights[start : start + per_layer // directions]
            stacked = [
                Value(self._get_value(w).name, (directions, *w.shape), True) for w in layer_weights
            ]
            output = torch.empty(shape, device="meta")
            inputs, value = (value, *stacked), self.register_value(output, self._generate_name())
            self._add_node(op, layer_weights, inputs, [value], {"layout": batch_first})
        final_states = [torch.empty_like(tensor, device="meta") for tensor in states]
        for tensor in final_states:
            self.register_value(tensor, self._generate_name())
        return output, *final_states


def _collect_tensors(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _run_operator(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Call `function`, converting all tensor arguments to meta tensors if any is one."""
    if any(tensor.is_meta for tensor in _collect_tensors((args, kwargs))):
        if name in SHAPE_PRESERVING_OPERATORS:
            return args[0] if function._schema.is_mutable else torch.empty_like(args[0])
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    return function(*args, **kwargs)


def _get_storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _extract_attributes(function: Any, name: str, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the ONNX attributes that affect the cost of the call to the aten operator `name`."""
    names = (argument.name for argument in function._schema.arguments)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    attributes = {"group": arguments.get("groups", 1), "transB": name == "linear"}
    if "pool" in name and (window := arguments.get("kernel_size")):
        # One size may stand for both axes of a `max_pool2d`.
        attributes["kernel_shape"] = window if len(window) > 1 else window * int(name[-2])
    return attributes
