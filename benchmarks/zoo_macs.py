"""Checks every architecture's shipped layers against a new trace and PyTorch's FLOP counter.

python benchmarks/zoo_macs.py
"""

import sys

import torch
from torch.utils.flop_counter import FlopCounterMode

from rangeline.services.cost.traces import compute_trace_key, read_shipped_trace
from rangeline.training.architectures import ARCHITECTURES, Architecture
from rangeline.training.tracing import trace_architecture


def count_macs(module: torch.nn.Module, shape: tuple[int, ...]) -> int:
    """Return PyTorch's MAC count for `module` on an input of `shape`.

    It runs on the meta device, because the counter misses the fused CPU kernels of attention and
    LSTMs.
    """
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        module.eval()(torch.empty(shape, device="meta"))
    return counter.get_total_flops() // 2


def find_problems(architecture: Architecture) -> list[str]:
    """Return a message for each mismatch with PyTorch's MAC count or with the shipped trace."""
    layers, shipped = (
        trace_architecture(architecture),
        read_shipped_trace(compute_trace_key(architecture)),
    )
    with torch.device("meta"):
        network = architecture.build_network(10)
    problems = []
    if (counted := count_macs(network, layers.input_shapes[0])) != layers.macs:
        problems.append(f"the trace has {layers.macs:,} MACs, but PyTorch counts {counted:,}")
    if shipped is None or shipped.rows != layers.rows:
        problems.append(f"run `python -m rangeline.services.cost.traces {architecture.name}`")
    return problems


if __name__ == "__main__":
    problems_by_name = {
        name: problems for name, row in ARCHITECTURES.items() if (problems := find_problems(row))
    }
    for name, problems in problems_by_name.items():
        print(f"{name}: {'; '.join(problems)}")
    match_count = len(ARCHITECTURES) - len(problems_by_name)
    print(f"{match_count} of {len(ARCHITECTURES)} architectures agree exactly.")
    sys.exit(bool(problems_by_name))
