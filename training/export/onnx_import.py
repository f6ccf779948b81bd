"""Imports an externally trained ONNX network as a model. Needs onnx, but not torch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError, Message

from rangeline.costmodel import read_onnx_file
from rangeline.shared.errors import InvalidInputError, prefix_errors
from rangeline.shared.models import ModelStore, StoredModel, validate_model_name
from rangeline.shared.models.recognizer import Graph
from rangeline.shared.preprocessing import ImagePreprocessor, Preprocessor, ProfilePreprocessor
from rangeline.shared.schema import apply_overrides
from rangeline.training.data import Dataset
from rangeline.training.data.preprocessor_fit import fit_preprocessor
from rangeline.training.data.splits import ValidationSet, split_dataset
from rangeline.training.export.calibration import calibrate_graph
from rangeline.training.export.model_builder import NetworkArtifacts, build_single_network_model
from rangeline.training.export.ood import append_ood_score
from rangeline.training.recipes import Augmentation


def import_network(
    file: Path,
    name: str,
    store: ModelStore,
    data: Dataset,
    *,
    classes: Sequence[str] = (),
    preprocessor_overrides: Mapping[str, Any] | None = None,
) -> StoredModel:
    """Publish the ONNX graph in `file` as model `name`, calibrated on `data`.

    `classes` is the order of the graph's logits, by default that of `data.classes`. Half of `data`
    fits the in-distribution score, and the other half the temperatures and thresholds.
    """
    validate_model_name(name)
    classes = tuple(classes or data.classes)
    if len(set(data.get_class_indices(classes))) != len(classes):
        raise InvalidInputError(
            f"{data.root} must contain chips of every class in {', '.join(classes)}, and no class "
            "may be listed twice."
        )
    with prefix_errors(file):
        model = _load_onnx_model(file)
        preprocessor = apply_overrides(_infer_preprocessor(model), preprocessor_overrides or {})
        preprocessor = fit_preprocessor(data, preprocessor, keep_rows=True)
        graph = _standardize_graph_interface(model)
        _validate_graph(graph, preprocessor, len(classes))

    split = split_dataset(data, 0.5, seed=0)
    graph = append_ood_score(graph, preprocessor, split.training, Augmentation())
    calibrated = calibrate_graph(graph, ValidationSet(split.validation, classes, preprocessor))
    artifacts = NetworkArtifacts(
        architecture="imported",
        preprocessor=preprocessor,
        parameter_count=sum(int(np.prod(tensor.dims)) for tensor in model.graph.initializer),
        graph=graph,
    )
    return build_single_network_model(
        artifacts,
        calibrated,
        data,
        classes=classes,
        recipe={"imported": file.name},
        libraries=(onnx, onnxruntime, np),
    ).publish_model(store, name)


def _load_onnx_model(file: Path) -> onnx.ModelProto:
    """Load `file` with its external data embedded, and with no initializer listed as an input."""
    try:
        model = onnx.load_model_from_string(read_onnx_file(file))
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node or not model.graph.output:
        raise InvalidInputError("is not an ONNX graph. Export one with `torch.onnx.export`.")
    # PyTorch exports the weights as external data by default.
    with _translate_onnx_errors("cannot read its external data, which must be in its directory"):
        onnx.load_external_data_for_model(model, str(file.parent))
    if _has_external_data(model):
        raise InvalidInputError(
            "has external data that cannot be embedded. Export it with `external_data=False`."
        )
    # Old exporters also list the weights as inputs.
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in initializer_names]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)
    return model


def _has_external_data(message: Message) -> bool:
    """Return whether any tensor nested in `message` refers to an external file."""
    if isinstance(message, onnx.TensorProto):
        return message.data_location == onnx.TensorProto.EXTERNAL
    return any(
        _has_external_data(child)
        for field, value in message.ListFields()
        if field.message_type
        for child in ([value] if isinstance(value, Message) else value)
    )


def _infer_preprocessor(model: onnx.ModelProto) -> Preprocessor:
    """Return the default preprocessor for the graph's input rank, with the graph's static sizes."""
    shapes = [
        [dimension.dim_value for dimension in graph_input.type.tensor_type.shape.dim]
        for graph_input in model.graph.input
    ]
    preprocessor: Preprocessor
    match shapes:
        case [[_, 1, rows, columns]]:
            preprocessor, sizes = ImagePreprocessor(), {"rows": rows, "columns": columns}
        case [[_, length, rows]]:
            preprocessor, sizes = ProfilePreprocessor(), {"rows": rows, "sequence_length": length}
        case _:
            raise InvalidInputError(
                f"takes inputs of shapes {shapes}, but one input is required. Export it with shape "
                "(batch, 1, rows, columns) for images, or (batch, profile, range) for sequences."
            )
    return apply_overrides(preprocessor, {key: size for key, size in sizes.items() if size})


def _standardize_graph_interface(model: onnx.ModelProto) -> bytes:
    """Give `model` dynamic batch and length axes and the outputs `logits` and `features`.

    `model` is modified in place and returned serialised. A final softmax is bypassed. If the graph
    has no `features` output, the input of its final Gemm is used, or else the logits.
    """
    output_names = [output.name for output in model.graph.output]
    prefix = "network/"
    with _translate_onnx_errors("is not a valid graph"):
        onnx.compose.add_prefix(model, prefix, inplace=True)
    graph = model.graph
    producers = {output: node for node in graph.node for output in node.output}

    def skip_operator(value: str, *operators: str) -> str:
        """Return the first input of `value`'s producer if it is in `operators`, else `value`."""
        node = producers.get(value)
        return str(node.input[0]) if node and node.op_type in operators else value

    scores = prefix + ("logits" if "logits" in output_names else output_names[0])
    logits = skip_operator(scores, "Softmax", "LogSoftmax")
    features = prefix + "features" if "features" in output_names else skip_operator(logits, "Gemm")
    if any(
        output.name == features and len(output.type.tensor_type.shape.dim) == 3
        for output in graph.output
    ):
        features = _append_step_pooling(graph, features)
    del graph.output[:], graph.value_info[:]
    for name, value in ("logits", logits), ("features", features):
        graph.node.append(onnx.helper.make_node("Identity", [value], [name]))
        graph.output.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", None])
        )
    axes = graph.input[0].type.tensor_type.shape.dim
    axes[0].dim_param = "batch"
    if len(axes) == 3:
        axes[1].dim_param = "length"
    serialised: bytes = model.SerializeToString()
    return serialised


def _append_step_pooling(graph: onnx.GraphProto, features: str) -> str:
    """Append the mean over steps of `features` (batch, step, feature), and return its name."""
    graph.node.extend(
        [
            onnx.helper.make_node("Transpose", [features], ["steps_last"], perm=[0, 2, 1]),
            onnx.helper.make_node("GlobalAveragePool", ["steps_last"], ["step_means"]),
            onnx.helper.make_node("Flatten", ["step_means"], ["pooled_features"]),
        ]
    )
    return "pooled_features"


def _validate_graph(graph: bytes, preprocessor: Preprocessor, class_count: int) -> None:
    """Check that `graph` runs at several batch sizes and lengths, with `class_count` logits."""
    with _translate_onnx_errors("does not load in ONNX Runtime"):
        runtime_graph = Graph(graph)
    max_length, *trailing_shape = preprocessor.input_shape
    for batch_size, length in (1, max_length), (3, max_length), (2, 1):
        inputs = np.random.default_rng(0).standard_normal(
            (batch_size, length, *trailing_shape), np.float32
        )
        with _translate_onnx_errors(
            f"fails on float32 inputs of shape {inputs.shape}. Export it with a dynamic batch "
            "axis and, for sequences, a dynamic length (`dynamic_shapes` in PyTorch)"
        ):
            logits = runtime_graph.compute_outputs(list(inputs), ["logits"])
            runtime_graph.compute_outputs(list(inputs), ["features"])
        if logits.shape != (batch_size, class_count):
            raise InvalidInputError(
                f"returns {logits.shape[-1]} logits for each input, but the data has {class_count} "
                "classes. Provide chips of exactly the classes that it was trained on."
            )


@contextmanager
def _translate_onnx_errors(cause: str) -> Iterator[None]:
    """Re-raise any exception as `InvalidInputError`, with `cause` before the original message."""
    try:
        yield
    except Exception as error:  # onnx and onnxruntime errors have no narrower common base class.
        raise InvalidInputError(f"{cause} ({str(error).strip()[:300]}).") from None
