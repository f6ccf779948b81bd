"""Exports a PyTorch network to ONNX, and verifies that both give the same outputs."""

import io
import warnings
from typing import Final

import numpy as np
import torch
from torch import Tensor, nn

from rangeline.shared.errors import ConflictError
from rangeline.shared.models.recognizer import Graph
from rangeline.training.networks.base import Network

_OPSET: Final = 20
_OUTPUT_NAMES: Final = ("logits", "features")
_RELATIVE_TOLERANCE: Final = 1e-3
"""Maximum difference, as a fraction of the largest output magnitude or of 1 if that is larger."""


def export_graph(network: Network, input_shape: tuple[int, ...]) -> bytes:
    """Return a serialised ONNX graph from `input` to `logits` and `features`, verified on the CPU.

    `input_shape` excludes the batch axis. A sequence graph accepts any length up to
    `input_shape[0]`.
    """
    wrapper = _ExportWrapper(network).cpu().eval()
    is_sequence = len(input_shape) == 2
    dynamic_input_axes = {0: "batch", 1: "length"} if is_sequence else {0: "batch"}
    buffer = io.BytesIO()
    # The tracing exporter takes a tenth of the time of the default one, and keeps a recurrent
    # network's length dynamic. `require_same_outputs` checks what its warnings are about.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            wrapper,
            (torch.zeros(2, *input_shape),),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=_OPSET,
            input_names=["input"],
            output_names=list(_OUTPUT_NAMES),
            dynamic_axes={"input": dynamic_input_axes}
            | {name: {0: "batch"} for name in _OUTPUT_NAMES},
        )
    require_same_outputs(buffer.getvalue(), network, input_shape)
    return buffer.getvalue()


def require_same_outputs(graph: bytes, network: Network, input_shape: tuple[int, ...]) -> None:
    """Raise `ConflictError` unless `graph` matches `network` at several batch sizes and lengths."""
    runtime_graph, wrapper = Graph(graph), _ExportWrapper(network).eval()
    max_length, *trailing_shape = input_shape
    rng = np.random.default_rng(0)
    for batch_size, length in (1, max_length), (3, max_length), (1, 1), (2, (max_length + 1) // 2):
        inputs = rng.standard_normal((batch_size, length, *trailing_shape), np.float32)
        if len(input_shape) == 2:
            inputs /= np.linalg.norm(inputs, axis=-1, keepdims=True)  # Profiles have unit energy.
        with torch.no_grad():
            outputs = wrapper(torch.from_numpy(inputs))
        expected = torch.cat([output.flatten(1) for output in outputs], dim=1).numpy()
        max_error = np.abs(
            runtime_graph.compute_outputs(list(inputs), _OUTPUT_NAMES) - expected
        ).max()
        if not max_error <= _RELATIVE_TOLERANCE * max(np.abs(expected).max(), 1.0):
            raise ConflictError(
                f"the exported graph differs from the trained network by {max_error:.3g} on "
                f"inputs of shape {inputs.shape}, so no model was stored. If the loss was very "
                "large, lower `learning_rate`; otherwise report this as a bug."
            )


class _ExportWrapper(nn.Module):
    """Exposes `Network.compute_outputs` as `forward`, which the exporter traces."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.compute_outputs(inputs)
