"""`Client.cost`: the client of the cost service."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf.message import Message

from rangeline.costmodel import BEST, DEFAULT_PRESET, Cost, read_onnx_file, remove_weights
from rangeline.costmodel.comparison import ComparisonRow
from rangeline.costmodel.placement import Plan, Workload, read_workload
from rangeline.costmodel.queries import (
    Attachments,
    ComparisonQuery,
    EstimateQuery,
    select_query_fields,
)
from rangeline.protos.v1 import cost_pb2 as pb
from rangeline.protos.v1.cost_pb2_grpc import CostStub
from rangeline.services.api.conversions import convert_to_message
from rangeline.services.client.connection import Connection
from rangeline.shared.errors import prefix_errors

type NameOrPath = str | os.PathLike[str]
"""A name that the server resolves, or the path of a local .onnx or .toml file to attach."""


class CostClient:
    """Estimates and compares the latency and energy of models, and plans their placement."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stub = CostStub(connection.channel)

    def estimate(
        self,
        model: NameOrPath,
        accelerator: NameOrPath = DEFAULT_PRESET,
        *,
        dataflow: str = BEST,
        array: str | None = None,
        batch: int = 1,
        sequence_length: int | None = None,
        input_size: int | None = None,
        by_layer: bool = False,
    ) -> Cost:
        """Return the latency and energy of `batch` inputs of `model` on `accelerator`.

        `dataflow` is `ws`, `is`, `os` or `best`. `array`, such as "32x32", replaces the
        accelerator's arrays with one systolic array. `sequence_length` and `input_size` (pixels per
        side) override the input size. `by_layer` adds the cost of each layer.
        """
        model, accelerator = os.fspath(model), os.fspath(accelerator)
        query = EstimateQuery(**select_query_fields(EstimateQuery, locals()))
        request = _build_request(
            pb.EstimateRequest, query, Attachments.from_names([model], [accelerator])
        )
        response = self._connection.call(self._stub.Estimate, request)
        return msgspec.convert(_extract_fields(response), Cost, from_attributes=True)

    def compare(
        self,
        models: NameOrPath | Iterable[NameOrPath] = (),
        accelerators: NameOrPath | Iterable[NameOrPath] = DEFAULT_PRESET,
        *,
        dataflows: str | Iterable[str] = BEST,
        batch: int = 1,
        sequence_length: int | None = None,
        input_size: int | None = None,
        accuracy: Mapping[str, float] | None = None,
    ) -> list[ComparisonRow]:
        """Return a row per accelerator, dataflow and model. Empty `models` means all architectures.

        `accuracy` maps model names to fractions measured on one test set. Only models with the same
        `accuracy_source` are ranked against each other.
        """
        models, accelerators, dataflows = map(_to_name_list, (models, accelerators, dataflows))
        query = ComparisonQuery(**select_query_fields(ComparisonQuery, locals()))
        request = _build_request(
            pb.CompareRequest, query, Attachments.from_names(models, accelerators)
        )
        response = self._connection.call(self._stub.Compare, request)
        return msgspec.convert(_extract_fields(response)["rows"], list[ComparisonRow])

    def plan(self, workload: Workload | NameOrPath) -> Plan:
        """Return a placement for `workload`, a record or the path of a TOML file.

        An infeasible workload raises no error: check `feasible` in the result.
        """
        directory = Path()
        if not isinstance(workload, Workload):
            directory, workload = Path(workload).parent, read_workload(Path(workload))
        request = _build_request(
            pb.PlanRequest, workload, Attachments.from_workload(workload, directory)
        )
        response = self._connection.call(self._stub.Plan, request)
        return msgspec.convert(_extract_fields(response), Plan, from_attributes=True)


def _to_name_list(names: NameOrPath | Iterable[NameOrPath]) -> list[str]:
    name_list = [names] if isinstance(names, str | os.PathLike) else names
    return [os.fspath(name) for name in name_list]


def _build_request[R: (pb.EstimateRequest, pb.CompareRequest, pb.PlanRequest)](
    request_type: type[R], query: object, attachments: Attachments
) -> R:
    """Encode `query` as `request_type`, attaching accelerators and graphs without weights."""
    request = convert_to_message(query, request_type)
    for name, accelerator in attachments.accelerators.items():
        values = msgspec.json.decode(msgspec.json.encode(accelerator))
        request.attachments.accelerators[name].update(values)
    for name, graph in attachments.graphs.items():
        with prefix_errors(name):
            data = graph if isinstance(graph, bytes) else read_onnx_file(graph)
            request.attachments.graphs[name] = remove_weights(data)
    return request


def _extract_fields(message: Message) -> dict[str, Any]:
    """Return the set fields of `message` as a dict, which is faster than protobuf's JSON mapping.

    Nested messages with only plain fields are left for msgspec to read by attribute.
    """
    values = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            nested_fields = field.message_type.fields if field.message_type else ()
            is_plain = not any(f.is_repeated or f.containing_oneof for f in nested_fields)
            values[field.name] = list(value if is_plain else map(_extract_fields, value))
        elif not field.containing_oneof or message.HasField(field.name):
            values[field.name] = value
    return values
