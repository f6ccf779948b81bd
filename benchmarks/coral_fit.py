"""Fits the Coral presets' four constants to Google's latencies, and tests them leave-one-out.

    python benchmarks/coral_fit.py edgetpu_measured_latency.csv

Each network is predicted by constants fitted without any of its rows, on either device.
"""

import csv
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
import torchvision
from msgspec.structs import replace
from scipy.optimize import least_squares
from scipy.stats import spearmanr

from rangeline.costmodel import Accelerator, Layers, estimate, preset
from rangeline.training.tracing import trace_module

DEVICES = {"usb3": "coral-usb", "dev_board": "coral-dev-board"}
CONSTANTS = ("efficiency", "vector_ops_per_cycle", "call_overhead_us", "off_chip_gb_per_s")
# Round guesses, so that the presets' fitted values do not leak into a held-out prediction.
START, LOWEST, HIGHEST = (0.5, 64, 100, 0.3), (0.01, 1, 1, 0.01), (1, 4096, 10_000, 10)


class Measurement(NamedTuple):
    network: str
    device: str
    layers: Layers
    latency_ms: float


def read_measurements(path: Path) -> list[Measurement]:
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    sides = {row["equivalent"]: int(row["input_size"]) for row in rows}
    layers = {
        name: trace_module(build_network(name), (1, 3, side, side)) for name, side in sides.items()
    }
    return [
        Measurement(name, DEVICES[row["device"]], layers[name], float(row["latency_ms"]))
        for row in rows
        if (name := row["equivalent"])
    ]


def build_network(name: str) -> torch.nn.Module:
    with torch.device("meta"):
        if name == "googlenet":
            return torchvision.models.googlenet(aux_logits=False, init_weights=False)
        if name in torchvision.models.list_models():
            return torchvision.models.get_model(name)
        return timm.create_model(name)


def apply_constants(device: str, values: Sequence[float]) -> Accelerator:
    """Return the preset `device` with its `CONSTANTS` set to `values`."""
    base = preset(device)
    compute = replace(base.compute, **dict(zip(CONSTANTS[:3], values, strict=False)))
    return replace(base, compute=compute, memory=replace(base.memory, off_chip_gb_per_s=values[3]))


def fit_constants(device: str, measurements: Sequence[Measurement]) -> list[float]:
    """Return the `CONSTANTS` of `device` that best fit its `measurements`.

    Residuals are in log latency, so small and large networks have equal weight. The loss is robust,
    because the network variant that Google timed is not always known.
    """
    device_measurements = [
        measurement for measurement in measurements if measurement.device == device
    ]

    def compute_residuals(logarithms):
        accelerator = apply_constants(device, np.exp(logarithms))
        return [
            np.log(estimate(m.layers, accelerator).latency_ms / m.latency_ms)
            for m in device_measurements
        ]

    bounds = np.log(LOWEST), np.log(HIGHEST)
    solution = least_squares(
        compute_residuals, np.log(START), bounds=bounds, loss="soft_l1", f_scale=0.1, ftol=1e-4
    )
    return np.exp(solution.x).tolist()


def predict_held_out(measurements: Sequence[Measurement]) -> list[float]:
    """Return the latency in ms of each measurement, from a fit that excludes its network."""
    predictions = {}
    for network, device, layers, _ in measurements:
        if (network, device) not in predictions:
            constants = fit_constants(device, [m for m in measurements if m.network != network])
            accelerator = apply_constants(device, constants)
            predictions[network, device] = estimate(layers, accelerator).latency_ms
    return [predictions[m.network, m.device] for m in measurements]


def score_predictions(
    predicted: Sequence[float], measurements: Sequence[Measurement]
) -> tuple[float, ...]:
    """Return the median relative error, the fraction within 30%, and the rank correlation."""
    measured = [measurement.latency_ms for measurement in measurements]
    errors = np.abs(np.divide(predicted, measured) - 1)
    return np.median(errors), np.mean(errors <= 0.3), spearmanr(predicted, measured).statistic


def main(path: Path) -> None:
    measurements = read_measurements(path)
    for device in DEVICES.values():
        values = zip(CONSTANTS, fit_constants(device, measurements), strict=True)
        print(device, *(f"{name} = {value:.3g}" for name, value in values), sep="\n  ")
    held_out = predict_held_out(measurements)
    print(f"\n{'network':20}{'device':17}{'measured ms':>12}{'held out ms':>13}{'error':>8}")
    for (network, device, _, measured), predicted in zip(measurements, held_out, strict=True):
        error = predicted / measured - 1
        print(f"{network:20}{device:17}{measured:12.1f}{predicted:13.1f}{error:+8.0%}")
    shipped = [estimate(m.layers, preset(m.device)).latency_ms for m in measurements]
    for title, predicted in (("leave-one-out", held_out), ("presets as shipped", shipped)):
        median, within, rank = score_predictions(predicted, measurements)
        print(f"{title}: median error {median:.1%}, {within:.0%} within 30%, rank corr. {rank:.3f}")


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
