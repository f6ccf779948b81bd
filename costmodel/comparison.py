"""Compares networks on an accelerator, giving the data of Melzer et al.'s Figures 4 and 5."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TextIO

import msgspec

from rangeline.costmodel.accelerator import Accelerator
from rangeline.costmodel.estimation.costs import Cost
from rangeline.costmodel.estimation.estimate import estimate
from rangeline.costmodel.graph.layers import Layers
from rangeline.costmodel.pareto import find_pareto_front
from rangeline.shared.schema import Record


@dataclass(frozen=True, kw_only=True, slots=True)
class Candidate:
    """A network to compare. `accuracy_source` identifies the data behind `accuracy`."""

    name: str
    layers: Layers
    family: str = ""
    accuracy: float | None = None
    accuracy_source: str = ""


class ComparisonRow(Record, frozen=True, kw_only=True):
    """The cost of one network, relative to the others with the same accelerator and dataflow."""

    network: str
    family: str
    accelerator: str
    dataflow: str
    macs: int
    weights: int
    latency_ms: float
    energy_mj: float
    activation_energy_mj: float
    """The part of `energy_mj` spent on activation functions."""
    relative_latency: float
    """`latency_ms` as a fraction of the largest latency in the comparison."""
    relative_energy: float
    utilisation: float
    limit: str
    accuracy: float | None = None
    accuracy_source: str = ""
    pareto: bool = False
    """Whether the row is on the Pareto front of accuracy, latency and energy of its source."""


def compare_networks(
    candidates: Sequence[Candidate], accelerator: Accelerator, *, dataflow: str, batch: int = 1
) -> list[ComparisonRow]:
    """Return one row per candidate, in order, with the cost of `batch` inputs on `accelerator`."""
    costs = [
        estimate(candidate.layers, accelerator, dataflow=dataflow, batch=batch).report(
            by_layer=False
        )
        for candidate in candidates
    ]
    max_latency_ms = max(cost.latency_ms for cost in costs)
    max_energy_mj = max(cost.energy_mj for cost in costs)
    front_indices = _find_front_indices(candidates, costs)
    return [
        ComparisonRow(
            network=candidate.name,
            family=candidate.family,
            accelerator=accelerator.name,
            dataflow=dataflow,
            macs=cost.macs,
            weights=candidate.layers.weights,
            latency_ms=cost.latency_ms,
            energy_mj=cost.energy_mj,
            activation_energy_mj=cost.energy_mj_by_part.activations,
            relative_latency=cost.latency_ms / max_latency_ms,
            relative_energy=cost.energy_mj / (max_energy_mj or 1),
            utilisation=cost.utilisation,
            limit=cost.limit,
            accuracy=candidate.accuracy,
            accuracy_source=candidate.accuracy_source,
            pareto=index in front_indices,
        )
        for index, (candidate, cost) in enumerate(zip(candidates, costs, strict=True))
    ]


def group_by_accuracy_source(rows: Iterable[ComparisonRow]) -> dict[str, list[ComparisonRow]]:
    """Group `rows` by `accuracy_source`, which is empty for the rows without an accuracy."""
    groups: dict[str, list[ComparisonRow]] = {}
    for row in rows:
        groups.setdefault(row.accuracy_source, []).append(row)
    return groups


def write_csv(rows: Iterable[ComparisonRow], file: TextIO) -> None:
    """Write a header and `rows` to `file` as CSV, escaping text that resembles a formula."""
    writer = csv.writer(file)
    writer.writerow(ComparisonRow.__struct_fields__)
    writer.writerows(map(_escape_formula, msgspec.structs.astuple(row)) for row in rows)


def _escape_formula(cell: object) -> object:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def _find_front_indices(candidates: Sequence[Candidate], costs: Sequence[Cost]) -> set[int]:
    """Return the indices of the networks on the Pareto front of their own `accuracy_source`.

    Accuracies from different sources are not comparable. Where there are several sources, a
    network that is alone in its source is not ranked.
    """
    points_by_source = defaultdict[str, dict[int, tuple[float, ...]]](dict)
    for index, (candidate, cost) in enumerate(zip(candidates, costs, strict=True)):
        if candidate.accuracy is not None:
            point = -candidate.accuracy, cost.latency_ms, cost.energy_mj
            points_by_source[candidate.accuracy_source][index] = point
    return {
        index
        for points in points_by_source.values()
        if len(points) > 1 or len(points_by_source) == 1
        for index in find_pareto_front(points, key=points.__getitem__)
    }
