"""Checks a training step and the ONNX export of every architecture.

    python tests/zoo.py RESULTS.jsonl [NAME...]

Each architecture runs in a separate process. Those that RESULTS.jsonl lists as passed are skipped.
"""

import json
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

from rangeline.training.architectures import ARCHITECTURES, find_architecture
from rangeline.training.export.onnx_export import export_graph
from rangeline.training.trainer import require_exportable


def check_training_step_and_export(architecture):
    """Assert that every parameter has a finite gradient and that ONNX Runtime matches PyTorch."""
    torch.manual_seed(0)
    require_exportable(architecture, 10)
    network = architecture.build_network(10)
    # An untrained deep network barely depends on its input, so any graph would match it.
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.momentum = 1.0
            norm.weight.data.clamp_(min=0.2)
    inputs = torch.randn(8, *architecture.preprocessor.input_shape)
    if architecture.input_kind == "sequence":
        inputs = nn.functional.normalize(inputs, dim=-1)

    nn.functional.cross_entropy(network(inputs), torch.arange(8)).backward()
    for name, parameter in network.named_parameters():
        assert parameter.grad is not None, f"{name} is never used"
        assert parameter.grad.isfinite().all(), f"{name} has no finite gradient"
    torch.optim.SGD(network.parameters(), lr=1e-5).step()
    network.zero_grad()

    with torch.no_grad():
        first_features, second_features = network.eval().extract_features(inputs[:2])
    assert (first_features - second_features).abs().max() > 2e-3 * max(
        first_features.abs().max(), 1
    ), "the input is ignored"
    export_graph(network, architecture.preprocessor.input_shape)


def _measure_architecture(name):
    """Check the architecture `name`, and return the process's CPU time and peak memory."""
    check_training_step_and_export(ARCHITECTURES[name])
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return {"cpu_seconds": round(time.process_time(), 1), "peak_mib": peak_mib}


def main(results_path, *names):
    results_path = Path(results_path)
    previous_results = (
        map(json.loads, results_path.read_text().splitlines()) if results_path.exists() else []
    )
    passed_names = {result["name"] for result in previous_results if "error" not in result}
    requested_names = [find_architecture(name).name for name in names] or list(ARCHITECTURES)
    with torch.device("meta"):  # Import torchvision and timm once, before forking.
        ARCHITECTURES["mobilenet-v2"].build_network(10)
    for name in (name for name in requested_names if name not in passed_names):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
            future = executor.submit(_measure_architecture, name)
        if error := future.exception():
            line = json.dumps({"name": name, "error": repr(error)})
        else:
            line = json.dumps({"name": name, **future.result()})
            passed_names.add(name)
        with results_path.open("a") as file:
            print(line, file=file)
        print(line, flush=True)
    print(f"{len(passed_names.intersection(requested_names))} of {len(requested_names)} passed")
    return 0 if passed_names.issuperset(requested_names) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
