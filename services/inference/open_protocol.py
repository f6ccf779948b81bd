"""The Open Inference Protocol (KServe v2), for third-party clients such as Triton's."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any, Final

import numpy as np
from grpc_health.v1.health import aio as grpc_health
from grpc_health.v1.health_pb2 import HealthCheckRequest
from numpy.typing import NDArray

from rangeline.protos.open_inference import protocol_pb2 as pb
from rangeline.services.api.conversions import validate_array_size
from rangeline.services.inference.batch_execution import TargetResult
from rangeline.services.inference.model_cache import ModelCache
from rangeline.services.inference.open_protocol_parameters import parse_parameters
from rangeline.services.inference.targets import MAX_CHIPS, RecognitionTarget
from rangeline.services.runtime import wire
from rangeline.services.runtime.handlers import Context, get_deadline_s
from rangeline.shared.errors import (
    InvalidInputError,
    RangelineError,
    UnavailableError,
    prefix_errors,
    suggest_choice,
)
from rangeline.shared.models import StoredModel, validate_threshold
from rangeline.shared.readers import convert_array_to_chip
from rangeline.shared.results import Answer

_INPUT_NAME: Final = "chip"
_RAW_INPUTS_FIELD: Final = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_OUTPUT_DATATYPES: Final = {
    "probabilities": "FP32",
    "label": "BYTES",
    "classes": "BYTES",
    "in_distribution_score": "FP32",
}


class OpenProtocolServicer:
    def __init__(self, model_cache: ModelCache, health: grpc_health.HealthServicer) -> None:
        self._model_cache = model_cache
        self._health = health

    async def ServerLive(self, _: pb.ServerLiveRequest, context: Context) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(
        self, _: pb.ServerReadyRequest, context: Context
    ) -> pb.ServerReadyResponse:
        health = await self._health.Check(HealthCheckRequest(), context)
        return pb.ServerReadyResponse(ready=health.status == health.SERVING)

    async def ModelReady(
        self, request: pb.ModelReadyRequest, context: Context
    ) -> pb.ModelReadyResponse:
        try:
            batcher = self._model_cache.get_batcher(
                _format_model_ref(request.name, request.version)
            )
            await batcher.loader.load_recognizer()
        except RangelineError:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    async def ServerMetadata(
        self, _: pb.ServerMetadataRequest, context: Context
    ) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(name="rangeline", version=version("rangeline"))

    async def ModelMetadata(
        self, request: pb.ModelMetadataRequest, context: Context
    ) -> pb.ModelMetadataResponse:
        model = self._model_cache.store.open_model(_format_model_ref(request.name, request.version))
        classes, tensor = model.manifest.classes, pb.ModelMetadataResponse.TensorMetadata
        needs_phase = any(
            member.preprocessor.trained_on == "complex" for member in model.manifest.members
        )
        return pb.ModelMetadataResponse(
            name=model.name,
            versions=map(str, self._model_cache.store.list_versions(model.name)),
            platform="onnx_onnxv1",
            inputs=[
                tensor(name=_INPUT_NAME, datatype="FP32", shape=[-1, -1, -1] + [2] * needs_phase)
            ],
            outputs=[
                tensor(name=name, datatype=_OUTPUT_DATATYPES[name], shape=shape)
                for name, shape in _get_output_shapes(-1, model).items()
            ],
            properties={"classes": json.dumps(classes)},
        )

    async def ModelInfer(self, encoded: bytes, context: Context) -> pb.ModelInferResponse:
        request, raw_inputs = wire.parse_excluding_field(
            pb.ModelInferRequest, encoded, _RAW_INPUTS_FIELD
        )
        batcher = self._model_cache.get_batcher(
            _format_model_ref(request.model_name, request.model_version)
        )
        model, output_names = batcher.model, _get_output_names(request)
        reading, threshold, timeout_s = parse_parameters(request)
        validate_threshold(threshold, model.manifest)
        chips = _decode_input_tensor(request, [*raw_inputs, *request.raw_input_contents])
        targets = [
            RecognitionTarget(
                model.ref, [partial(convert_array_to_chip, pixels, reading)], threshold
            )
            for pixels in chips
        ]
        results = batcher.recognize_targets(targets, get_deadline_s(context), is_unary=True)
        try:
            async with asyncio.timeout(timeout_s):
                predictions = await _collect_predictions(results)
        except TimeoutError:
            raise UnavailableError(
                f"the request did not complete within its 'timeout' of {timeout_s:g} s."
            ) from None
        shapes, contents = (
            _get_output_shapes(len(chips), model),
            _encode_outputs(predictions, model),
        )
        tensor = pb.ModelInferResponse.InferOutputTensor
        return pb.ModelInferResponse(
            model_name=model.name,
            model_version=str(model.version),
            id=request.id,
            outputs=[
                tensor(name=name, datatype=_OUTPUT_DATATYPES[name], shape=shapes[name])
                for name in output_names
            ],
            raw_output_contents=[contents[name] for name in output_names],
        )


def _format_model_ref(name: str, version: str) -> str:
    """Join the protocol's model `name` and optional `version`, which the store then validates."""
    return f"{name}@{version}" if version else name


async def _collect_predictions(results: AsyncIterator[TargetResult]) -> list[Answer]:
    """Return all predictions, or raise the first error: the protocol has no per-row errors."""
    predictions: list[Answer] = []
    async for result in results:
        if isinstance(result, RangelineError):
            with prefix_errors(f"{_INPUT_NAME}[{len(predictions)}]"):
                raise result
        predictions.append(result)
    return predictions


def _decode_input_tensor(
    request: pb.ModelInferRequest, raw_inputs: Sequence[bytes | memoryview]
) -> NDArray[Any]:
    """Validate the input tensor, and return complex or real chips, shape (batch, rows, columns)."""
    if [(tensor.name, tensor.datatype) for tensor in request.inputs] != [(_INPUT_NAME, "FP32")]:
        raise InvalidInputError(f"send exactly one input, named {_INPUT_NAME!r}, of type FP32.")
    [tensor] = request.inputs
    shape = tuple(tensor.shape)
    if len(shape) < 3 or shape[3:] not in ((), (2,)) or not 1 <= shape[0] <= MAX_CHIPS:
        raise InvalidInputError(
            f"{_INPUT_NAME} has shape {shape[:9]}. Send [batch, rows, columns, 2] for I and Q, or "
            f"[batch, rows, columns] for magnitudes, with a batch of 1 to {MAX_CHIPS:,}."
        )
    typed_fields = [field.name for field, _ in tensor.contents.ListFields()]
    if (len(raw_inputs), typed_fields) not in ((1, []), (0, ["fp32_contents"])):
        raise InvalidInputError(
            f"send {_INPUT_NAME}'s values once: in raw_input_contents or contents.fp32_contents."
        )
    data = raw_inputs[0] if raw_inputs else np.array(tensor.contents.fp32_contents, "<f4").tobytes()
    validate_array_size(len(data), np.dtype("<f4"), shape)
    size = tensor.parameters.get("binary_data_size")
    if size and (declared_bytes := size.int64_param or size.uint64_param) != len(data):
        raise InvalidInputError(
            f"parameter 'binary_data_size' is {declared_bytes:,}, but {_INPUT_NAME} has "
            f"{len(data):,} bytes."
        )
    return np.ndarray(shape[:3], "<c8" if len(shape) == 4 else "<f4", data)


def _get_output_names(request: pb.ModelInferRequest) -> list[str]:
    """Return the validated, distinct output names of `request`, or all if it lists none."""
    names = [*dict.fromkeys(output.name for output in request.outputs)] or [*_OUTPUT_DATATYPES]
    for name in names:
        if name not in _OUTPUT_DATATYPES:
            hint = suggest_choice(name[:40], _OUTPUT_DATATYPES)
            raise InvalidInputError(f"there is no output {name[:40]!r}. {hint}")
    return names


def _get_output_shapes(batch_size: int, model: StoredModel) -> dict[str, list[int]]:
    class_count = len(model.manifest.classes)
    return {
        "probabilities": [batch_size, class_count],
        "label": [batch_size],
        "classes": [class_count],
        "in_distribution_score": [batch_size],
    }


def _encode_outputs(predictions: Sequence[Answer], model: StoredModel) -> dict[str, bytes]:
    """Return the raw contents of each output. A missing label is empty, and a missing score NaN."""
    probabilities = [[*prediction.probabilities.values()] for prediction in predictions]
    scores = [prediction.in_distribution_score for prediction in predictions]
    return {
        "probabilities": np.array(probabilities, "<f4").tobytes(),
        "label": _encode_strings([prediction.label or "" for prediction in predictions]),
        "classes": _encode_strings(model.manifest.classes),
        "in_distribution_score": np.array(scores, "<f4").tobytes(),  # converts None to NaN
    }


def _encode_strings(texts: Sequence[str]) -> bytes:
    """Encode a BYTES tensor: each UTF-8 string follows its 32-bit little-endian length."""
    return b"".join(len(data).to_bytes(4, "little") + data for data in map(str.encode, texts))
