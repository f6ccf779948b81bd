"""Placement of model streams on accelerators.

This package exports the records only. `planner.plan_placement` loads the MILP solver.
"""

from rangeline.costmodel.placement.plan import ConstraintViolation, Plan, Pool, StreamAssignment
from rangeline.costmodel.placement.workload import Device, Stream, Workload, read_workload

__all__ = [
    "ConstraintViolation",
    "Device",
    "Plan",
    "Pool",
    "Stream",
    "StreamAssignment",
    "Workload",
    "read_workload",
]
