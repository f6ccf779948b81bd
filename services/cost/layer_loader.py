"""Loads the layers of networks, in this process or in a subprocess.

The service uses a subprocess, which isolates it from importing torch, from the memory use of large
graphs and from parser crashes.
"""

import contextlib
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Final, Literal

import msgspec

from rangeline.costmodel import InputSize, Layers, model_layers, onnx_layers
from rangeline.shared import errors
from rangeline.shared.models import ModelStore
from rangeline.shared.schema import Record
from rangeline.training.architectures import find_architecture

_STARTUP_TIMEOUT_S: Final = 60
_TIMEOUT_PER_NETWORK_S: Final = 10


class NetworkSource(Record, frozen=True, kw_only=True):
    """A network to load at input `size`. `graph` holds the ONNX bytes if `kind` is "graph"."""

    kind: Literal["architecture", "model", "graph"]
    name: str
    size: InputSize
    graph: bytes = b""


class _LoaderResponse(Record, frozen=True, kw_only=True):
    layers: tuple[Layers, ...] = ()
    error: tuple[str, str] | None = None
    """The name of an exception class in `errors`, and its message."""


def load_in_process(sources: Sequence[NetworkSource], store: ModelStore) -> Sequence[Layers]:
    """Return the layers of each of `sources`, opening stored models from `store`."""
    return [_load_source(source, store) for source in sources]


def load_in_subprocess(sources: Sequence[NetworkSource], store: ModelStore) -> Sequence[Layers]:
    """Run `load_in_process` in a child process, and re-raise its errors.

    A timeout raises `UnavailableError`, and a crash raises `InvalidInputError`.
    """
    timeout_s = _STARTUP_TIMEOUT_S + _TIMEOUT_PER_NETWORK_S * len(sources)
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, store.root],
            input=msgspec.msgpack.encode(sources),
            stdout=subprocess.PIPE,
            timeout=timeout_s,
            check=True,
        )
    except subprocess.TimeoutExpired:
        raise errors.UnavailableError(
            f"{sources[0].name:.200}: reading the layers timed out after {timeout_s} s. "
            "Retry when the cost service is less loaded, or use a smaller network."
        ) from None
    except subprocess.CalledProcessError:
        raise errors.InvalidInputError(
            f"{sources[0].name:.200}: the process that read the layers crashed. "
            "Check that the graph is valid and fits in memory."
        ) from None
    response = msgspec.msgpack.decode(child.stdout, type=_LoaderResponse)
    if response.error:
        kind, message = response.error
        raise getattr(errors, kind)(message)
    return response.layers


def _load_source(source: NetworkSource, store: ModelStore) -> Layers:
    if source.kind == "model":
        return model_layers(store.open_model(source.name), source.size)
    if source.kind == "graph":
        with errors.prefix_errors(source.name):
            return onnx_layers(source.graph, source.size)
    if find_spec("torch") is None:
        raise errors.ConflictError(
            f"{source.name} is pre-traced only at its default input size. Other sizes need "
            "torch, which is not installed. Omit the size, or install the `train` extra."
        )
    from rangeline.training.tracing import trace_architecture

    return trace_architecture(find_architecture(source.name), source.size)


def _handle_parent_request(store: ModelStore) -> None:
    """Read MessagePack sources from stdin and write a `_LoaderResponse` to stdout."""
    sources = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=list[NetworkSource])
    try:
        with contextlib.redirect_stdout(sys.stderr):
            response = _LoaderResponse(layers=tuple(load_in_process(sources, store)))
    except errors.RangelineError as error:
        response = _LoaderResponse(error=(type(error).__name__, str(error)))
    sys.stdout.buffer.write(msgspec.msgpack.encode(response))


if __name__ == "__main__":
    _handle_parent_request(ModelStore(Path(sys.argv[1])))
