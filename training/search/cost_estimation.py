"""Inference cost of a candidate architecture, estimated from tensor shapes without weights."""

import math
import sys
from dataclasses import replace

import msgspec

from rangeline.costmodel import Accelerator, estimate
from rangeline.training.architectures import Architecture
from rangeline.training.data import Dataset
from rangeline.training.data.preprocessor_fit import fit_preprocessor
from rangeline.training.requests import Budget
from rangeline.training.search.records import InferenceCost
from rangeline.training.tracing import trace_architecture


def adapt_to_dataset(candidate: Architecture, data: Dataset) -> Architecture:
    """Return `candidate` with the preprocessor and input shape that training on `data` uses."""
    keep_rows = "rows" in candidate.recipe.front_end
    return replace(
        candidate, preprocessor=fit_preprocessor(data, candidate.preprocessor, keep_rows=keep_rows)
    )


def estimate_inference_cost(
    candidate: Architecture, accelerator: Accelerator, class_count: int
) -> InferenceCost:
    layers = trace_architecture(candidate, class_count=class_count)
    cost = estimate(layers, accelerator)
    size_mb = layers.weights * accelerator.memory.word_bytes / 1e6
    return InferenceCost(latency_ms=cost.latency_ms, energy_mj=cost.energy_mj, size_mb=size_mb)


def compute_constraint_values(cost: InferenceCost, budget: Budget) -> dict[str, float]:
    """Return log(cost / limit) for each limit set in `budget`. A positive value is a violation."""
    limits = msgspec.to_builtins(budget)
    ratios = {name: getattr(cost, name) / limit for name, limit in limits.items()}
    return {name: math.log(ratio or sys.float_info.min) for name, ratio in ratios.items()}
