"""The blocking client."""

import secrets
from collections.abc import Generator, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Final, Self

from msgspec.structs import replace

from rangeline.protos.v1 import inference_pb2, ingest_pb2
from rangeline.protos.v1.inference_pb2_grpc import InferenceStub
from rangeline.protos.v1.ingest_pb2_grpc import IngestStub
from rangeline.services.api.conversions import decode_result, extract_answer_fields
from rangeline.services.client.connection import Connection
from rangeline.services.client.frame_stream import FrameStream
from rangeline.services.client.frames import (
    Frame,
    Target,
    convert_threshold,
    require_multiple_targets,
    write_frame,
    write_target,
)
from rangeline.services.client.models import ModelsClient
from rangeline.services.client.pending_frames import PendingFrame, PendingFrames
from rangeline.services.client.streaming import stream_targets
from rangeline.services.client.watch import Watch
from rangeline.shared.errors import InvalidInputError, RangelineError, suggest_choice
from rangeline.shared.read_options import DEFAULT_READING, Reading
from rangeline.shared.results import Answer, Result
from rangeline.shared.settings import SERVICES, ServiceName, Settings

if TYPE_CHECKING:
    from rangeline.services.client.cost import CostClient
    from rangeline.services.client.jobs import JobsClient

_SUBMIT: Final = ingest_pb2.DESCRIPTOR.services_by_name["Ingest"].methods_by_name["Submit"]
_RECOGNIZE: Final = inference_pb2.DESCRIPTOR.services_by_name["Inference"].methods_by_name[
    "Recognize"
]


class Client:
    """A thread-safe client of all Rangeline services.

    Omitted arguments default to the `RANGELINE_*` variables. `addresses` maps individual services
    to gRPC targets. A call to an unavailable or overloaded service is retried for up to
    `timeout_s`, and a long wait is logged to the logger `rangeline`. Every failure is a
    `RangelineError`.
    """

    def __init__(
        self,
        host: str | None = None,
        port: int | None = None,
        *,
        token: str | None = None,
        tls_certificate: str | None = None,
        addresses: Mapping[ServiceName, str] | None = None,
        timeout_s: float = 60.0,
    ) -> None:
        for name in addresses or ():
            if name not in SERVICES:
                raise InvalidInputError(
                    f"addresses has an unknown service {name!r}. "
                    f"{suggest_choice(str(name), SERVICES)}"
                )
        if not timeout_s > 0:
            raise InvalidInputError(f"timeout_s must be greater than 0, not {timeout_s}.")
        settings = Settings.from_environment(
            host=host, port=port, token=token, tls_certificate=tls_certificate
        )
        self._connections = {
            name: Connection(name, settings, timeout_s, (addresses or {}).get(name))
            for name in SERVICES
        }
        self._ingest, self._inference = self._connections["ingest"], self._connections["inference"]
        self._ingest_stub = IngestStub(self._ingest.channel)
        self._inference_stub = InferenceStub(self._inference.channel)
        self._pending_frames = PendingFrames(timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def recognize(
        self,
        target: Target,
        *,
        model: str,
        reading: Reading = DEFAULT_READING,
        threshold: float | None = None,
    ) -> Answer:
        """Return the prediction for one target. The server stores no state.

        It has a label if its `in_distribution_score` is at least `threshold`, by default 0.
        """
        write_target(target, model, reading, request := inference_pb2.RecognizeRequest(), threshold)
        response = self._inference.call_bulk(_RECOGNIZE, request)
        return Answer(**extract_answer_fields(response.recognition))

    def recognize_many(
        self,
        targets: Iterable[Target],
        *,
        model: str,
        reading: Reading = DEFAULT_READING,
        threshold: float | None = None,
        in_flight: int = 32,
    ) -> Generator[Answer]:
        """Yield a prediction per target, in order. An invalid target's has `error` set."""
        require_multiple_targets(targets)
        if threshold is not None:
            threshold = convert_threshold(threshold)
        return stream_targets(self._inference, targets, model, reading, threshold, in_flight)

    def stream(self, frames: Iterable[Frame], *, in_flight: int = 32) -> Generator[Result]:
        """Send frames as the source yields them, and yield their results in the same order.

        An invalid frame's result has `error` set, and the stream continues. A frame whose id is
        already in its track gets the result of that id's first use, with `duplicate` set.
        """
        stream = self._create_frame_stream(in_flight)
        return stream.stream_results(map(stream.register_frame, frames))

    def _create_frame_stream(self, in_flight: int) -> FrameStream:
        return FrameStream(
            self._ingest, self._inference, self._pending_frames, self.result, in_flight
        )

    def send(self, frame: Frame) -> Result:
        """Send one frame and wait for its result, which has `duplicate` set for a reused id."""
        return self._send_frame(frame, self._pending_frames.add_frame(frame))

    def _send_frame(self, frame: Frame, pending: PendingFrame) -> Result:
        source = secrets.token_hex(8)  # identifies the result as this call's, even after a retry
        self._submit_frame(frame, pending, source)
        result = self.result(frame.track, frame.id)
        if result.error is not None:
            raise RangelineError(result.error)
        return result if result.source == source else replace(result, duplicate=True)

    def submit(self, frame: Frame) -> bool:
        """Enqueue one frame without waiting for its result. Return False for a duplicate."""
        return self._submit_frame(frame, self._pending_frames.add_frame(frame))

    def _submit_frame(self, frame: Frame, pending: PendingFrame, source: str = "") -> bool:
        """Submit `frame`, and then deregister `pending`. Return False for a duplicate."""
        try:
            request = ingest_pb2.SubmitRequest(frame=ingest_pb2.Frame(source=source))
            write_frame(frame, request.frame)
            return not self._ingest.call_bulk(_SUBMIT, request).receipt.duplicate
        finally:
            self._pending_frames.remove_frames(pending)

    def result(self, track: str, frame: str) -> Result:
        """Wait for and return the result of the accepted frame with id `frame` in `track`."""
        request = inference_pb2.GetResultRequest(track=track, frame=frame)
        return decode_result(self._inference.call(self._inference_stub.GetResult, request).result)

    def watch(
        self, track: str = "", *, after: str | None = None, from_start: bool = False
    ) -> Watch:
        """Subscribe to the results of `track`, or of all tracks if it is empty.

        By default only new results are yielded. `after` resumes from a cursor, and `from_start`
        begins with the oldest retained result.
        """
        if after and from_start:
            raise InvalidInputError(f"after={after!r} and from_start=True conflict. Pass only one.")
        request = inference_pb2.WatchRequest(track=track, from_start=from_start)
        if after:
            request.after = after
        return Watch(self._inference, request)

    def end_track(self, track: str) -> int:
        """Delete the track's history, release its name, and return its frame count.

        The track ends after every frame that this client's streams have taken from their sources.
        """
        request = ingest_pb2.EndTrackRequest(track=track, request_id=secrets.token_hex(8))
        self._pending_frames.wait_for_track(track)
        return self._ingest.call(self._ingest_stub.EndTrack, request).frames

    def dead_letters(self) -> Iterator[Result]:
        """Yield the results of accepted frames that failed, oldest first."""
        request = ingest_pb2.ListDeadLettersRequest()
        while page := self._ingest.call(self._ingest_stub.ListDeadLetters, request).results:
            yield from map(decode_result, page)
            request.after = page[-1].cursor

    def resubmit(self, cursor: str) -> tuple[str, str]:
        """Resubmit the dead letter at `cursor` as a new frame, and return its track and id."""
        request = ingest_pb2.ResubmitDeadLetterRequest(cursor=cursor)
        receipt = self._ingest.call(self._ingest_stub.ResubmitDeadLetter, request).receipt
        return receipt.track, receipt.frame

    @cached_property
    def models(self) -> ModelsClient:
        return ModelsClient(self._inference)

    @cached_property
    def jobs(self) -> JobsClient:
        from rangeline.services.client.jobs import JobsClient

        return JobsClient(self._connections["jobs"])

    @cached_property
    def cost(self) -> CostClient:
        from rangeline.services.client.cost import CostClient

        return CostClient(self._connections["cost"])
