"""The gRPC methods of the cost service. They run in threads, since a cache miss takes seconds."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

import msgspec
from prometheus_client import Counter

from rangeline.costmodel import to_accelerator
from rangeline.costmodel.placement import Workload
from rangeline.costmodel.queries import Attachments, ComparisonQuery, EstimateQuery
from rangeline.protos.v1 import cost_pb2
from rangeline.services.api import metric_names
from rangeline.services.api.conversions import convert_to_record, to_plain_values
from rangeline.services.cost.estimator import CostEstimator
from rangeline.services.runtime.handlers import Context
from rangeline.shared.errors import InvalidInputError, prefix_errors

MAX_QUERY_BYTES: Final = 1 << 20
"""Size limit of a request, excluding its attached graphs."""

_THREAD_COUNT: Final = 16
_QUERIES = Counter(metric_names.COST_QUERIES, "Queries completed, by kind.", ["kind"])

_Request = cost_pb2.EstimateRequest | cost_pb2.CompareRequest | cost_pb2.PlanRequest


class CostServicer:
    def __init__(self, estimator: CostEstimator) -> None:
        self._estimator = estimator
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, "cost")

    async def Estimate(self, request: _Request, _: Context) -> cost_pb2.EstimateResponse:
        cost = await self._handle_request(
            "estimate", self._estimator.estimate_cost, request, EstimateQuery
        )
        return cost_pb2.EstimateResponse(**cost)

    async def Compare(self, request: _Request, _: Context) -> cost_pb2.CompareResponse:
        rows = await self._handle_request(
            "compare", self._estimator.compare_models, request, ComparisonQuery
        )
        return cost_pb2.CompareResponse(rows=rows)

    async def Plan(self, request: _Request, _: Context) -> cost_pb2.PlanResponse:
        plan = await self._handle_request("plan", self._estimator.plan_workload, request, Workload)
        return cost_pb2.PlanResponse(**plan)

    async def _handle_request[Q](
        self,
        kind: str,
        handler: Callable[[Q, Attachments], object],
        request: _Request,
        query_type: type[Q],
    ) -> Any:
        """Decode `request` as `query_type`, run `handler` in a thread and return plain values.

        `kind` is the label of the query counter.
        """

        def run_query() -> Any:
            attachments = _extract_attachments(request)
            return msgspec.to_builtins(handler(convert_to_record(request, query_type), attachments))

        values = await asyncio.get_running_loop().run_in_executor(self._executor, run_query)
        _QUERIES.labels(kind).inc()
        return values


def _extract_attachments(request: _Request) -> Attachments:
    """Remove the attachments from `request` and return them, enforcing `MAX_QUERY_BYTES`."""
    graphs = dict(request.attachments.graphs)
    request.attachments.ClearField("graphs")
    if request.ByteSize() > MAX_QUERY_BYTES:
        raise InvalidInputError(
            f"a request must be at most {MAX_QUERY_BYTES:,} bytes, excluding attached graphs."
        )
    accelerators = {}
    for name, values in request.attachments.accelerators.items():
        with prefix_errors(name[:100]):
            accelerators[name] = to_accelerator({"name": name} | to_plain_values(values))
    request.ClearField("attachments")
    return Attachments(graphs=graphs, accelerators=accelerators)
