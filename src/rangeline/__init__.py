"""Rangeline recognises vehicles in synthetic-aperture-radar chips as they stream in."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rangeline.services.client import Client, Frame
    from rangeline.services.client.async_client import AsyncClient
    from rangeline.shared.results import Answer
    from rangeline.shared.results import Result
    from rangeline.shared.errors import RangelineError
    from rangeline.shared.read_options import Reading
    from rangeline.training.selection import Selection

# ONNX Runtime reads this when it is imported; its API switch comes too late for the first event.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Each is imported on first use, so that commands and servers load only what they need.
_MODULE_BY_NAME = {
    "Answer": "shared.results",
    "AsyncClient": "services.client.async_client",
    "Client": "services.client",
    "Frame": "services.client",
    "RangelineError": "shared.errors",
    "Reading": "shared.read_options",
    "Result": "shared.results",
    "Selection": "training.selection",
}
__all__ = ["Answer", "AsyncClient", "Client", "Frame", "RangelineError", "Reading", "Result", "Selection"]


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
