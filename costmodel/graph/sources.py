"""Reads the layers of an ONNX graph or of a stored model."""

from pathlib import Path
from typing import Final

from msgspec.structs import replace

from rangeline.costmodel.graph.layers import DEFAULT_SIZE, InputSize, Layers
from rangeline.shared.errors import InvalidInputError, NotFoundError, prefix_errors
from rangeline.shared.models import StoredModel
from rangeline.shared.preprocessing import Preprocessor

_MAX_FILE_BYTES: Final = 2**31  # protobuf's own limit


def onnx_layers(graph: Path | bytes, size: InputSize = DEFAULT_SIZE) -> Layers:
    """Return the layers of one inference of `graph`, an ONNX file or its bytes, resized to `size`.

    A fixed batch size is divided out. External weight files are not opened and need not exist.
    """
    from rangeline.costmodel.graph.onnx_reader import read_graph  # onnx is slow to import

    if isinstance(graph, bytes):
        return read_graph(graph, size)
    with prefix_errors(graph):
        return read_graph(read_onnx_file(graph), size)


def read_onnx_file(path: Path) -> bytes:
    """Return the bytes of the ONNX file `path`. The caller adds the path to error messages."""
    try:
        if not path.is_file():
            raise NotFoundError("there is no such file. Check the path.")
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InvalidInputError("exceeds 2 GiB, the size limit of an ONNX file.")
        return path.read_bytes()
    except OSError as error:
        raise NotFoundError(f"cannot be read ({error.strerror}).") from None


def remove_weights(graph: bytes) -> bytes:
    """Return the ONNX model `graph` without its weight values, which do not affect its cost."""
    from rangeline.costmodel.graph.onnx_reader import remove_weight_values

    return remove_weight_values(graph)


def model_layers(model: StoredModel, size: InputSize = DEFAULT_SIZE) -> Layers:
    """Return the layers of all members of `model`, in sequence, with inputs resized to `size`.

    Each member receives the full input of its preprocessor. `model_layers(model).macs` is the
    number of multiply-accumulate operations in one inference.
    """
    members = []
    for member in model.manifest.members:
        graph = model.read_file(member.graph_file)
        # The sequence length is a dynamic axis in the graph of a sequence model.
        length = resize_preprocessor(member.preprocessor, size).input_shape[0]
        with prefix_errors(model.ref):
            members.append(onnx_layers(graph, replace(size, sequence_length=length)))
    return Layers.from_networks(members)


def resize_preprocessor(preprocessor: Preprocessor, size: InputSize) -> Preprocessor:
    """Return a copy of the preprocessor that produces network inputs of `size`."""
    return preprocessor.resize_input(sequence_length=size.sequence_length, pixels=size.pixels)
