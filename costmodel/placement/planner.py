"""Finds the best placement of a workload, or the nearest feasible workload if there is none."""

import bisect
from collections.abc import Callable, Sequence
from typing import Final

from msgspec.structs import replace

from rangeline.costmodel.accelerator import Accelerator
from rangeline.costmodel.graph.layers import Layers
from rangeline.costmodel.placement.milp import Objective, PlacementMilp
from rangeline.costmodel.placement.plan import Plan
from rangeline.costmodel.placement.pools import DeviceType
from rangeline.costmodel.placement.violations import (
    find_latency_violation,
    find_resource_violations,
)
from rangeline.costmodel.placement.workload import Stream, Workload

_RATE_FRACTIONS: Final = [percent / 100 for percent in range(99, 0, -1)]
_LATENCY_FACTORS: Final = (1.05, 1.1, 1.2, 1.3, 1.5, 1.75, 2, 2.5, 3, 4, 5, 7, 10, 15, 20)


def plan_placement(
    workload: Workload, networks: Sequence[Layers], accelerators: Sequence[Accelerator]
) -> Plan:
    """Assign the streams of `workload` to device pools, minimising device count or power.

    `networks` is parallel to `workload.streams`, and `accelerators` to `workload.devices`. An
    infeasible workload raises no error: the plan lists the constraint violations.
    """
    workload = replace(workload, streams=_assign_unique_labels(workload.streams))
    layers = {(s.model, s.size): n for s, n in zip(workload.streams, networks, strict=True)}
    device_types = [
        DeviceType(device.accelerator, accelerator, layers, workload)
        for device, accelerator in zip(workload.devices, accelerators, strict=True)
    ]
    latency_violations = [
        find_latency_violation(stream, device_types, workload.devices)
        for stream in workload.streams
    ]
    streams = tuple(
        replace(stream, latency_ms=violation.nearest) if violation else stream
        for stream, violation in zip(workload.streams, latency_violations, strict=True)
    )
    program = PlacementMilp(replace(workload, streams=streams), device_types)
    objectives: list[Objective] = [
        workload.minimise,
        "watts" if workload.minimise == "devices" else "devices",
    ]
    budget_w = workload.power_budget_w
    pools = (
        program.solve_placement(objectives, budget_w)
        or (budget_w and program.solve_placement(["watts", "devices"], None))
        or (budget_w and program.solve_placement(["extra", *objectives], budget_w))
        or program.solve_placement(["extra", "watts", "devices"], None)
    )
    assert pools, "without device and power limits, every stream can be assigned"
    violations = (*filter(None, latency_violations), *find_resource_violations(workload, pools))

    def is_feasible(rate_fraction: float = 1, latency_factor: float = 1) -> bool:
        """Return whether a placement exists with every rate and latency target scaled."""
        relaxed_streams = tuple(
            replace(
                stream,
                frames_per_s=stream.frames_per_s * rate_fraction,
                latency_ms=stream.latency_ms * latency_factor,
            )
            for stream in streams
        )
        return bool(
            PlacementMilp(replace(workload, streams=relaxed_streams), device_types).solve_placement(
                objectives[:1], budget_w
            )
        )

    rate_fraction = latency_factor = None
    if violations and not any(latency_violations) and program.is_exact:
        rate_fraction = _find_first_feasible(
            _RATE_FRACTIONS, lambda fraction: is_feasible(rate_fraction=fraction)
        )
        latency_factor = _find_first_feasible(
            _LATENCY_FACTORS, lambda factor: is_feasible(latency_factor=factor)
        )
    return Plan(
        feasible=not violations,
        optimal=program.is_exact,
        percentile=workload.percentile,
        devices=sum(pool.count for pool in pools),
        watts=sum(pool.watts for pool in pools),
        pools=tuple(pools),
        shortfalls=violations,
        feasible_rate_share=rate_fraction,
        feasible_latency_factor=latency_factor,
    )


def _find_first_feasible(
    values: Sequence[float], is_feasible: Callable[[float], bool]
) -> float | None:
    """Return the first feasible of `values`, ordered from strictest to loosest, by bisection."""
    index = bisect.bisect_left(values, True, key=is_feasible)
    return values[index] if index < len(values) else None


def _assign_unique_labels(streams: Sequence[Stream]) -> tuple[Stream, ...]:
    """Append the 1-based index to the name of each stream whose label is not unique."""
    labels = [stream.label for stream in streams]
    return tuple(
        replace(stream, name=f"{stream.label} #{index}")
        if labels.count(stream.label) > 1
        else stream
        for index, stream in enumerate(streams, 1)
    )
