"""Executes estimate, comparison and placement queries for both the CLI and the service."""

import itertools
from dataclasses import replace
from typing import Final

from rangeline.costmodel import Cost, estimate
from rangeline.costmodel.comparison import ComparisonRow, compare_networks
from rangeline.costmodel.placement import Plan, Workload
from rangeline.costmodel.placement.planner import plan_placement
from rangeline.costmodel.queries import Attachments, ComparisonQuery, EstimateQuery
from rangeline.services.cost.catalogue import ARCHITECTURE_PREFIX, LayerCatalogue
from rangeline.shared.errors import InvalidInputError, suggest_choice
from rangeline.shared.settings import Settings
from rangeline.training.architectures import ARCHITECTURES

MAX_COMPARISON_ROWS: Final = 4096


class CostEstimator:
    """Resolves the model and accelerator names of a query and runs the cost model on them."""

    def __init__(self, settings: Settings, *, use_subprocess: bool = False) -> None:
        self._catalogue = LayerCatalogue(settings, use_subprocess=use_subprocess)

    def estimate_cost(self, query: EstimateQuery, attachments: Attachments) -> Cost:
        """Return the cost of one batch. An input size override must apply to the model's input."""
        accelerator = query.apply_array(attachments.get_accelerator(query.accelerator))
        (network,) = self._catalogue.load_candidates([(query.model, query.size)], attachments)
        ranks = {len(shape) for shape in network.layers.input_shapes}
        if query.sequence_length and 3 not in ranks:
            raise InvalidInputError(
                f"{network.name} has no sequence input. Omit `sequence_length`."
            )
        if query.input_size and 4 not in ranks:
            raise InvalidInputError(f"{network.name} has no image input. Omit `input_size`.")
        result = estimate(network.layers, accelerator, dataflow=query.dataflow, batch=query.batch)
        return result.report(network.name, by_layer=query.by_layer)

    def compare_models(
        self, query: ComparisonQuery, attachments: Attachments
    ) -> list[ComparisonRow]:
        """Return a row per accelerator, dataflow and model, nested in that order.

        An input size override applies only to the models that have that kind of input.
        """
        names = query.models or tuple(ARCHITECTURE_PREFIX + name for name in ARCHITECTURES)
        configurations = list(
            itertools.product(map(attachments.get_accelerator, query.accelerators), query.dataflows)
        )
        if len(names) * len(configurations) > MAX_COMPARISON_ROWS:
            raise InvalidInputError(
                f"a comparison has at most {MAX_COMPARISON_ROWS:,} rows. Split it."
            )
        model_names = [name.removeprefix(ARCHITECTURE_PREFIX) for name in names]
        if unknown_names := [name for name in query.accuracy if name not in model_names]:
            hint = suggest_choice(unknown_names[0], model_names)
            raise InvalidInputError(
                f"`accuracy` names {unknown_names[0]!r:.80}, which is not compared. {hint}"
            )
        candidates = self._catalogue.load_candidates(
            [(name, query.size) for name in names], attachments
        )
        candidates = [
            replace(candidate, accuracy=query.accuracy[name], accuracy_source="given")
            if name in query.accuracy
            else candidate
            for name, candidate in zip(model_names, candidates, strict=True)
        ]
        return [
            row
            for accelerator, dataflow in configurations
            for row in compare_networks(
                candidates, accelerator, dataflow=dataflow, batch=query.batch
            )
        ]

    def plan_workload(self, workload: Workload, attachments: Attachments) -> Plan:
        """Return the best placement found for `workload`, which may be marked as infeasible."""
        accelerators = [
            attachments.get_accelerator(device.accelerator) for device in workload.devices
        ]
        candidates = self._catalogue.load_candidates(
            [(s.model, s.size) for s in workload.streams], attachments
        )
        return plan_placement(
            workload, [candidate.layers for candidate in candidates], accelerators
        )
