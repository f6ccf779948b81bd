"""Estimates the latency and energy of a network on an accelerator, without importing torch.

    layers = model_layers(store.open("mine"))  # or onnx_layers(path)
    layers.macs
    estimate(layers, preset("coral-usb")).latency_ms

`rangeline.training.tracing` gives the layers of an architecture or of any PyTorch module.
"""

from rangeline.costmodel.accelerator import (
    DEFAULT_PRESET,
    PRESETS,
    Accelerator,
    preset,
    read_accelerator,
    to_accelerator,
)
from rangeline.costmodel.estimation.costs import Cost, LayerCost
from rangeline.costmodel.estimation.dataflows import DATAFLOWS
from rangeline.costmodel.estimation.estimate import BEST, estimate
from rangeline.costmodel.estimation.report import Estimate
from rangeline.costmodel.graph.layers import (
    DEFAULT_SIZE,
    InputSize,
    Layer,
    Layers,
    Pixels,
    SequenceLength,
)
from rangeline.costmodel.graph.lowering import lower_graph
from rangeline.costmodel.graph.nodes import Node, Value
from rangeline.costmodel.graph.operators import FILTER_POSITIONS, VIEWS
from rangeline.costmodel.graph.sources import (
    model_layers,
    onnx_layers,
    read_onnx_file,
    remove_weights,
    resize_preprocessor,
)

__all__ = [
    "BEST",
    "DATAFLOWS",
    "DEFAULT_PRESET",
    "DEFAULT_SIZE",
    "FILTER_POSITIONS",
    "PRESETS",
    "VIEWS",
    "Accelerator",
    "Cost",
    "Estimate",
    "InputSize",
    "Layer",
    "LayerCost",
    "Layers",
    "Node",
    "Pixels",
    "SequenceLength",
    "Value",
    "estimate",
    "lower_graph",
    "model_layers",
    "onnx_layers",
    "preset",
    "read_accelerator",
    "read_onnx_file",
    "remove_weights",
    "resize_preprocessor",
    "to_accelerator",
]
