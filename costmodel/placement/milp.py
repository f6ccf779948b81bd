"""Formulates placement as a mixed-integer linear program (MILP), which HiGHS solves.

A stream either joins one shared pool, or is split among dedicated pools of different device types.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Final, Literal

from highspy import Highs, HighsModelStatus, highs_linear_expression, kSolutionStatusFeasible
from msgspec.structs import replace

from rangeline.costmodel.placement.plan import Pool
from rangeline.costmodel.placement.pools import DeviceType, PoolCandidate, compute_dynamic_watts
from rangeline.costmodel.placement.workload import Stream, Workload

type Objective = Literal["devices", "watts", "extra"]
"""`extra` is the number of devices used beyond the available counts."""

MAX_EXACT_STREAMS: Final = 8
_SOLVER_OPTIONS: Final[dict[str, float | str]] = {
    "output_flag": False,
    "threads": 1,
    "time_limit": 5.0,
    "mip_rel_gap": 1e-7,
    "presolve": "off",  # presolve costs several times what it saves on these programs
}


class PlacementMilp:
    """The candidate pools of a workload. `is_exact` is false if a solution may be suboptimal."""

    def __init__(self, workload: Workload, device_types: Sequence[DeviceType]) -> None:
        self._streams = streams = workload.streams
        self._available_counts = {
            k: d.count for k, d in zip(device_types, workload.devices, strict=True)
        }
        self._candidates = [
            (device_type, group, candidate)
            for device_type in device_types
            for group in _list_candidate_groups(streams, device_type)
            if (candidate := device_type.find_shared_pool([streams[index] for index in group]))
        ]
        self.is_exact = len(streams) <= MAX_EXACT_STREAMS

    def solve_placement(
        self, objectives: Sequence[Objective], budget_w: float | None
    ) -> list[Pool] | None:
        """Return the pools that minimise `objectives` lexicographically, or None if none are found.

        Total power is at most `budget_w`. Device counts are hard limits unless `objectives`
        contains `extra`. If the solver times out, `is_exact` becomes false and the result is the
        better of the solver's incumbent and a greedy placement.
        """
        pools, has_timed_out = self._solve_milp(objectives, budget_w)
        if not has_timed_out:
            return pools
        self.is_exact = False
        solutions = [pools] if pools else []
        greedy_pools = self._assign_greedily()
        totals = self._compute_totals(greedy_pools)
        is_within_counts = "extra" in objectives or not totals["extra"]
        if is_within_counts and totals["watts"] <= (budget_w or math.inf):
            solutions.append(greedy_pools)
        return min(
            solutions,
            key=lambda solution: [
                self._compute_totals(solution)[objective] for objective in objectives
            ],
            default=None,
        )

    def _compute_totals(self, pools: Sequence[Pool]) -> dict[Objective, float]:
        used_counts = Counter[str]()
        for pool in pools:
            used_counts[pool.accelerator] += pool.count
        limits = {
            device_type.name: count
            for device_type, count in self._available_counts.items()
            if count
        }
        return {
            "devices": used_counts.total(),
            "watts": sum(pool.watts for pool in pools),
            "extra": (
                Counter({name: used_counts[name] for name in limits}) - Counter(limits)
            ).total(),
        }

    def _assign_greedily(self) -> list[Pool]:
        """Assign every stream to a pool, preferring the pools with the most streams per device.

        Device counts are exceeded only for the streams that the available devices cannot take.
        """
        options = list(self._candidates)
        for (index, stream), device_type in itertools.product(
            enumerate(self._streams), self._available_counts
        ):
            if capacity := device_type.compute_max_frame_rate(stream):
                count = math.ceil(stream.frames_per_s / capacity)
                watts = count * device_type.idle_w + compute_dynamic_watts(
                    stream, device_type.estimate_dedicated_cost(stream)
                )
                options.append((device_type, (index,), PoolCandidate([stream], count, watts)))
        options.sort(key=lambda option: (option[2].count / len(option[1]), option[2].watts))
        remaining_counts = {
            device_type: count or math.inf for device_type, count in self._available_counts.items()
        }
        unassigned = set(range(len(self._streams)))
        pools = []
        for may_exceed_counts, (device_type, group, candidate) in itertools.product(
            (False, True), options
        ):
            is_available = may_exceed_counts or candidate.count <= remaining_counts[device_type]
            if is_available and unassigned.issuperset(group):
                unassigned.difference_update(group)
                remaining_counts[device_type] -= candidate.count
                pools.append(device_type.build_pool(candidate.streams, candidate.count))
        return pools

    def _solve_milp(
        self, objectives: Sequence[Objective], budget_w: float | None
    ) -> tuple[list[Pool] | None, bool]:
        """Return the best pools that HiGHS finds, if any, and whether it timed out."""
        solver = Highs()  # type: ignore[no-untyped-call]
        for option, value in _SOLVER_OPTIONS.items():
            solver.setOptionValue(option, value)
        totals = {
            objective: highs_linear_expression() for objective in ("devices", "watts", "extra")
        }
        assigned_fractions = [highs_linear_expression() for _ in self._streams]
        used = {device_type: highs_linear_expression() for device_type in self._available_counts}

        shared = []
        for device_type, group, candidate in self._candidates:
            is_chosen = solver.addBinary()
            shared.append((device_type, candidate, is_chosen))
            used[device_type] += candidate.count * is_chosen
            totals["watts"] += candidate.watts * is_chosen
            for index in group:
                assigned_fractions[index] += is_chosen
        dedicated = []
        for (index, stream), device_type in itertools.product(enumerate(self._streams), used):
            if capacity := device_type.compute_max_frame_rate(stream):
                fraction, count = solver.addVariable(ub=1), solver.addIntegral()
                dedicated.append((device_type, stream, fraction, count))
                # A coefficient below 1 could let a small load round to 0 devices within tolerance.
                solver.addConstr(max(stream.frames_per_s / capacity, 1) * fraction <= count)
                used[device_type] += count
                totals["watts"] += (
                    compute_dynamic_watts(stream, device_type.estimate_dedicated_cost(stream))
                    * fraction
                )
                totals["watts"] += device_type.idle_w * count
                assigned_fractions[index] += fraction
        solver.addConstrs(total == 1 for total in assigned_fractions)
        for device_type, available_count in self._available_counts.items():
            totals["devices"] += used[device_type]
            if available_count:
                extra = solver.addVariable(ub=solver.inf if "extra" in objectives else 0)
                solver.addConstr(used[device_type] <= available_count + extra)
                totals["extra"] += extra
        if budget_w:
            solver.addConstr(totals["watts"] <= budget_w)

        values, has_timed_out = _solve_in_order(
            solver, [totals[objective] for objective in objectives]
        )
        if values is None:
            return None, has_timed_out
        pools = [
            device_type.build_pool(candidate.streams, candidate.count)
            for device_type, candidate, is_chosen in shared
            if values[is_chosen.index] > 0.5
        ]
        for device_type, stream, fraction, count in dedicated:
            rate = stream.frames_per_s * round(values[fraction.index], 9)
            if rate > 0 and (devices := round(values[count.index])):
                rate = min(rate, devices * device_type.compute_max_frame_rate(stream))
                pools.append(device_type.build_pool([replace(stream, frames_per_s=rate)], devices))
        return pools, has_timed_out


def _solve_in_order(
    solver: Highs, objectives: Sequence[highs_linear_expression]
) -> tuple[Sequence[float] | None, bool]:
    """Minimise `objectives` lexicographically, stopping at the first timeout.

    Returns the variable values of the last feasible solution, if any, and whether it timed out.
    """
    values = None
    for objective in objectives:
        solver.minimize(objective)
        is_feasible = solver.getInfo().primal_solution_status == kSolutionStatusFeasible
        if is_feasible:
            values = solver.getSolution().col_value
        if solver.getModelStatus() == HighsModelStatus.kTimeLimit:
            return values, True
        if not is_feasible:
            break
        solver.addConstr(objective <= solver.getObjectiveValue() * (1 + 1e-7) + 1e-5)
    return values, False


def _list_candidate_groups(
    streams: Sequence[Stream], device_type: DeviceType
) -> list[tuple[int, ...]]:
    """Return the groups of stream indices that may share a pool of `device_type`.

    Up to `MAX_EXACT_STREAMS` streams, these are all subsets. Above that, they are the contiguous
    ranges in order of latency slack, which bounds the queueing delay, or of inference time, which
    causes it.
    """
    eligible_indices = [
        index for index, stream in enumerate(streams) if device_type.compute_max_frame_rate(stream)
    ]
    if len(streams) <= MAX_EXACT_STREAMS:
        sizes = range(2, len(eligible_indices) + 1)
        return [group for size in sizes for group in itertools.combinations(eligible_indices, size)]
    times_ms = [device_type.estimate_dedicated_cost(stream).latency_ms for stream in streams]
    by_slack = sorted(
        eligible_indices, key=lambda index: streams[index].latency_ms - times_ms[index]
    )
    by_time = sorted(eligible_indices, key=times_ms.__getitem__)
    index_ranges = list(itertools.combinations(range(len(eligible_indices)), 2))
    runs = (
        order[first : last + 1] for order in (by_slack, by_time) for first, last in index_ranges
    )
    return sorted({tuple(sorted(run)) for run in runs})
