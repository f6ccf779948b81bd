"""Assembles the cost service."""

from rangeline.protos.v1 import cost_pb2
from rangeline.services.cost.estimator import CostEstimator
from rangeline.services.cost.servicer import CostServicer
from rangeline.services.runtime.handlers import Api
from rangeline.services.runtime.server import Service
from rangeline.shared.settings import Settings


def build_service(settings: Settings) -> Service:
    """Return the `rangeline.v1.Cost` service, all of whose methods require the operator token."""
    servicer = CostServicer(CostEstimator(settings, use_subprocess=True))
    calls = cost_pb2.DESCRIPTOR.services_by_name["Cost"]
    # A query can start a subprocess or a solver, which the sensor token must not allow.
    return Service(apis=[Api(calls, servicer, operator_methods=calls.methods_by_name)])
