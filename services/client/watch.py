"""A subscription to results that resumes after a reconnection."""

from collections.abc import Iterator
from typing import Any, Self

import grpc

from rangeline.protos.v1 import inference_pb2 as pb
from rangeline.protos.v1.inference_pb2_grpc import InferenceStub
from rangeline.services.api.conversions import decode_result
from rangeline.services.client.connection import Connection, RetryPolicy
from rangeline.shared.results import Result


class Watch:
    """An iterator over results. The constructor subscribes, so no later result is missed."""

    def __init__(self, connection: Connection, request: pb.WatchRequest) -> None:
        self._connection, self._request = connection, request
        self._call: Any = None
        self._is_closed = False
        responses = self._receive_responses()
        next(responses, None)  # the first response contains only the starting cursor
        self._results = (
            decode_result(result) for response in responses for result in response.results
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        return next(self._results)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the iteration. Thread-safe."""
        self._is_closed = True
        self._call.cancel()

    def _receive_responses(self) -> Iterator[pb.WatchResponse]:
        """Yield responses until closed, resuming from the last cursor after a transient error."""
        connection, retry_policy = self._connection, RetryPolicy(self._connection)
        watch = InferenceStub(connection.get_channel(0, for_streams=True)).Watch
        while not self._is_closed:
            self._call = watch(self._request, metadata=connection.metadata)
            if self._is_closed:
                self._call.cancel()
            try:
                for response in self._call:
                    retry_policy.record_success()
                    self._request.after = response.cursor
                    yield response
            except grpc.RpcError as rpc_error:
                if not self._is_closed:
                    retry_policy.wait_or_raise(rpc_error)
