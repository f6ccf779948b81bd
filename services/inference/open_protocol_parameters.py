"""Validation of the parameters of an Open Inference Protocol request, so that none is ignored."""

from collections.abc import Mapping
from typing import Any, Final

from rangeline.protos.open_inference import protocol_pb2 as pb
from rangeline.shared.errors import InvalidInputError, prefix_errors, suggest_choice
from rangeline.shared.read_options import Reading
from rangeline.shared.schema import to_record

type _Value = str | int | float | bool

_READING_TYPES: Final = {"scaling": str, "radar": str, "content": str}
_REQUEST_TYPES: Final = {**_READING_TYPES, "threshold": float, "timeout": int}
_INPUT_TYPES: Final = {"binary_data_size": int}
_TYPE_NAMES: Final = {str: "a string", int: "an integer", float: "a number"}
_DEFAULT_VALUES: Final[Mapping[str, tuple[_Value, ...]]] = {
    "sequence_id": (0, ""),
    "sequence_start": (False,),
    "sequence_end": (False,),
    "priority": (0,),
    "classification": (0,),
    "binary_data": (True,),
    "binary_data_output": (True,),
    "content_type": ("np",),
}
"""Values that request the server's default behaviour, and are therefore accepted."""
_UNSUPPORTED_PREFIXES: Final = {
    "sequence_": "Each row is recognised independently. To combine the chips of one target, call "
    "rangeline.v1.Inference/Recognize or rangeline.v1.Ingest/Submit.",
    "classification": "Omit class_count, and read the outputs 'label' and 'probabilities'.",
    "shared_memory_": "Send and receive tensors in the messages.",
    "priority": "Requests are served in order of arrival. Omit it.",
    "binary_data": "Outputs are always in raw_output_contents. Omit it.",
}


def parse_parameters(request: pb.ModelInferRequest) -> tuple[Reading, float | None, float | None]:
    """Return the request's reading options, and its threshold and timeout in seconds, if set."""
    values = _read_values(request.parameters, _REQUEST_TYPES)
    for tensor in request.inputs:
        if tensor.parameters:
            with prefix_errors(f"input {tensor.name[:40]!r}"):
                _read_values(tensor.parameters, _INPUT_TYPES)
    for output in request.outputs:
        if output.parameters:
            with prefix_errors(f"output {output.name[:40]!r}"):
                _read_values(output.parameters, {})
    if (timeout_us := int(values.pop("timeout", 0))) < 0:
        raise InvalidInputError(
            f"parameter 'timeout' is {timeout_us}. Set it in microseconds, or to 0 for no timeout."
        )
    threshold = float(values.pop("threshold")) if "threshold" in values else None
    return to_record(values, Reading), threshold, timeout_us / 1e6 or None


def _read_values(
    parameters: Mapping[str, pb.InferParameter], types: Mapping[str, type]
) -> dict[str, _Value]:
    """Return the values of the parameters in `types`. Any other must have its default value."""
    values: dict[str, Any] = {}
    for name in sorted(parameters):
        if (field := parameters[name].WhichOneof("parameter_choice")) is None:
            raise InvalidInputError(f"parameter {name[:40]!r} has no value. Set one, or omit it.")
        value = getattr(parameters[name], field)
        if name in types:
            if type(value) is not types[name] and (type(value), types[name]) != (int, float):
                raise InvalidInputError(
                    f"parameter {name!r} must be {_TYPE_NAMES[types[name]]}, not {value!r:.40}."
                )
            values[name] = value
        elif value not in _DEFAULT_VALUES.get(name, ()):
            raise InvalidInputError(
                f"parameter {name[:40]!r} = {value!r:.40} is not supported. "
                + _get_hint(name[:40], types)
            )
    return values


def _get_hint(name: str, types: Mapping[str, type]) -> str:
    """Return the fix for the unsupported parameter `name`, where `types` are supported."""
    for prefix, hint in _UNSUPPORTED_PREFIXES.items():
        if name.startswith(prefix):
            return hint
    if name in _REQUEST_TYPES:
        return "Set it on the request instead."
    return suggest_choice(name, types) if types is _REQUEST_TYPES else "Omit it."
