"""Finds the constraints that a workload violates, and the nearest feasible value of each."""

import math
from collections.abc import Sequence

from rangeline.costmodel.placement.plan import ConstraintViolation, Pool
from rangeline.costmodel.placement.pools import DeviceType
from rangeline.costmodel.placement.workload import Device, Stream, Workload


def find_latency_violation(
    stream: Stream, device_types: Sequence[DeviceType], devices: Sequence[Device]
) -> ConstraintViolation | None:
    """Return a violation if one inference of `stream` exceeds its target on every device type.

    `devices` is parallel to `device_types`.
    """
    if any(device_type.compute_max_frame_rate(stream) for device_type in device_types):
        return None
    fastest = min(
        device_types, key=lambda device_type: device_type.estimate_dedicated_cost(stream).latency_ms
    )
    count = max(
        devices[device_types.index(fastest)].count or 1, fastest.compute_min_device_count([stream])
    )
    assignment = fastest.build_pool([stream], count).streams[0]
    nearest_ms = _round_up_significant(assignment.tail_ms)
    return ConstraintViolation(
        constraint="latency_ms",
        subject=stream.label,
        asked=stream.latency_ms,
        nearest=nearest_ms,
        message=f"{stream.label} cannot meet {stream.latency_ms:g} ms: one inference takes "
        f"{assignment.inference_ms:.3g} ms at best, on {fastest.name}. With queueing on "
        f"{count} devices, latency_ms = {nearest_ms:g} is feasible.",
    )


def find_resource_violations(
    workload: Workload, pools: Sequence[Pool]
) -> list[ConstraintViolation]:
    """Return the device counts and the power budget of `workload` that `pools` exceed."""
    violations = []
    for device in workload.devices:
        required_count = sum(pool.count for pool in pools if pool.accelerator == device.accelerator)
        if device.count and required_count > device.count:
            violations.append(
                ConstraintViolation(
                    constraint="count",
                    subject=device.accelerator,
                    asked=device.count,
                    nearest=required_count,
                    message=f"Too few devices: the plan needs {required_count} "
                    f"{device.accelerator}, but count = {device.count}.",
                )
            )
    watts, budget_w = sum(pool.watts for pool in pools), workload.power_budget_w
    if budget_w and watts > budget_w * (1 + 1e-6):
        violations.append(
            ConstraintViolation(
                constraint="power_budget_w",
                subject="",
                asked=budget_w,
                nearest=_round_up_significant(watts),
                message=f"A budget of {budget_w:g} W is too small: "
                f"power_budget_w = {_round_up_significant(watts):g} is feasible.",
            )
        )
    return violations


def _round_up_significant(value: float) -> float:
    """Round `value` strictly up to three significant figures, so the printed value is feasible."""
    digits = 2 - math.floor(math.log10(value))
    return round(value * 1.0001 + 0.5 * 10.0**-digits, digits)
