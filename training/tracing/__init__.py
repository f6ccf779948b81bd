"""The layers of a PyTorch module, for the cost model. Importing this imports torch.

estimate(trace_module(module, (1, 3, 224, 224)), preset("coral-usb")).latency_ms
"""

from rangeline.training.tracing.tracer import trace_architecture, trace_module

__all__ = ["trace_architecture", "trace_module"]
