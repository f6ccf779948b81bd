"""Measures this CPU as a device, then compares its estimates with ONNX Runtime's real times.

python benchmarks/cpu_check.py [ARCHITECTURE...]
"""

import statistics
import sys
import tomllib

from rangeline.costmodel import InputSize, estimate, onnx_layers, to_accelerator
from rangeline.costmodel.cpu_calibration import measure_cpu, measure_inference_s
from rangeline.training.architectures import find_architecture
from rangeline.training.export.onnx_export import export_graph

DEFAULT_ARCHITECTURES = (
    "rlat rlat-paper lstm transformer sarnet resnet18 squeezenet mobilenet-v2 efficientnet-b0"
)


def main(names: list[str]) -> None:
    cpu = to_accelerator({"name": "cpu"} | tomllib.loads(measure_cpu()))
    errors = []
    print(f"{'network':20}{'measured ms':>12}{'estimated ms':>14}{'error':>8}")
    for row in map(find_architecture, names):
        shape = row.preprocessor.input_shape
        graph = export_graph(row.build_network(10), shape)
        measured_ms = 1000 * measure_inference_s(graph, (1, *shape))
        layers = onnx_layers(graph, InputSize(sequence_length=shape[0]))
        estimated_ms = estimate(layers, cpu).latency_ms
        errors.append(estimated_ms / measured_ms - 1)
        print(f"{row.name:20}{measured_ms:12.3f}{estimated_ms:14.3f}{errors[-1]:+8.0%}")
    print(f"median error {statistics.median(map(abs, errors)):.0%}")


if __name__ == "__main__":
    main(sys.argv[1:] or DEFAULT_ARCHITECTURES.split())
