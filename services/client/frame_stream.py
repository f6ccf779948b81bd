"""One call of `Client.stream`: matches receipts and results to the frames that were sent."""

import secrets
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Final

from msgspec.structs import replace

from rangeline.protos.v1 import inference_pb2, ingest_pb2
from rangeline.services.api.status_codes import encode_request
from rangeline.services.client.connection import Connection
from rangeline.services.client.frames import Frame, write_frame
from rangeline.services.client.in_flight import InFlightLimiter
from rangeline.services.client.pending_frames import PendingFrame, PendingFrames
from rangeline.services.client.pipeline import Pipeline
from rangeline.services.client.watch import Watch
from rangeline.shared.errors import OverloadedError, RangelineError, UnavailableError
from rangeline.shared.results import Result

_INGEST_METHODS: Final = ingest_pb2.DESCRIPTOR.services_by_name["Ingest"].methods_by_name

type RegisteredFrame = tuple[Frame, PendingFrame]


class FrameStream:
    """Three threads share its state: they send frames, read receipts, and read results.

    Only the sending thread depends on the caller, so a frame source may wait for receipts.
    """

    def __init__(
        self,
        ingest: Connection,
        inference: Connection,
        pending_frames: PendingFrames,
        get_result: Callable[[str, str], Result],
        in_flight: int,
    ) -> None:
        self._inference, self._pending_frames = inference, pending_frames
        self._get_result = get_result
        self._source = secrets.token_hex(8)
        self._submissions = Pipeline[PendingFrame, ingest_pb2.Receipt](
            ingest, _INGEST_METHODS["SubmitStream"], unpack=lambda response: response.receipts
        )
        self._limiter = InFlightLimiter[Result](in_flight, inference.timeout_s, self._submissions)
        self._closed = Future[Any]()
        self._lock = threading.Lock()
        self._unsubmitted: set[PendingFrame] = set()
        self._unresolved: dict[tuple[str, str], PendingFrame] = {}
        self._watch_cursor = "0-0"

    def register_frame(self, frame: Frame) -> RegisteredFrame:
        """Make `end_track` wait for `frame`. Call this as soon as the source yields it."""
        with self._lock:
            pending = self._pending_frames.add_frame(frame)
            self._unsubmitted.add(pending)
        if self._closed.done():
            self.close()
        return frame, pending

    def stream_results(self, frames: Iterable[RegisteredFrame]) -> Generator[Result]:
        """Send the registered `frames`, and yield their results in the same order."""
        request = inference_pb2.WatchRequest(source=self._source)
        with Watch(self._inference, request) as watch:
            self._limiter.start_thread(lambda: self._read_results(watch))
            self._limiter.start_thread(self._read_receipts)
            try:
                yield from self._limiter.stream_responses(
                    frames, self._send_frame, self._submissions.finish_sending
                )
            finally:
                self.close()

    def close(self) -> None:
        """Discard the unsent frames. Those in transit stay pending until their receipts arrive."""
        with self._lock:
            if not self._closed.done():
                self._closed.set_result(None)
            self._pending_frames.remove_frames(
                *self._unsubmitted, *self._submissions.drain_unsent()
            )
            self._unsubmitted.clear()

    def _send_frame(self, registered: RegisteredFrame) -> Future[Result]:
        """Enqueue a frame, and return the future of its result. An invalid frame gets an error."""
        frame, pending = registered
        try:
            request = ingest_pb2.SubmitStreamRequest()
            write_frame(frame, request.frames.add(source=self._source))
            encoded = encode_request(request)
        except RangelineError as error:
            with self._lock:
                self._unsubmitted.discard(pending)
            self._pending_frames.remove_frames(pending)
            pending.future.set_result(Result(track=frame.track, frame=frame.id, error=str(error)))
            return pending.future
        # Results are matched by track and id, so a repeated id waits for its earlier use. Only
        # ingest knows if it is a duplicate: that use may be rejected, or its track may have ended.
        if earlier_use := self._unresolved.get(key := (frame.track, frame.id)):
            wait([earlier_use.future, self._closed], return_when=FIRST_COMPLETED)
        with self._lock:
            if not self._closed.done():
                self._unsubmitted.remove(pending)
                self._unresolved[key] = pending
                self._submissions.enqueue_item(pending, encoded)
        return pending.future

    def _read_results(self, watch: Watch) -> None:
        """Resolve each frame with its result, or buffer a result that precedes its receipt."""
        for result in watch:
            with self._lock:
                self._watch_cursor = result.cursor
                if pending := self._unresolved.get((result.track, result.frame)):
                    if pending.is_accepted:
                        self._resolve_frame(pending, result)
                    else:
                        pending.early_result = result

    def _read_receipts(self) -> None:
        try:
            for pending, receipt in self._submissions:
                try:
                    if not self._closed.done():
                        self._apply_receipt(pending, receipt)
                finally:  # after the lookup of a duplicate, which needs its track
                    self._pending_frames.remove_frames(pending)
        except BaseException:
            self.close()
            raise
        finally:
            self._pending_frames.remove_frames(*self._submissions.cancel_call())

    def _apply_receipt(self, pending: PendingFrame, receipt: ingest_pb2.Receipt) -> None:
        """Resolve a rejected, duplicate or completed frame. Otherwise mark it as accepted."""
        result = None
        if receipt.HasField("error"):
            result = Result(track=pending.track, frame=pending.id, error=receipt.error.message)
        elif receipt.duplicate and pending.early_result is None:
            result = self._fetch_duplicate_result(pending)
        with self._lock:
            # A frame that was resent after a lost receipt gets its result from the watch.
            if pending.early_result is not None:
                self._resolve_frame(pending, pending.early_result)
            elif result is None or self._is_pending_on_watch(result):
                pending.is_accepted = True
            else:
                self._resolve_frame(pending, result)

    def _fetch_duplicate_result(self, pending: PendingFrame) -> Result:
        """Return the result of the id's first use, or an error result if it is not retained."""
        try:
            return replace(self._get_result(pending.track, pending.id), duplicate=True)
        except UnavailableError, OverloadedError:
            raise
        except RangelineError as error:
            message = f"the frame id was already used, and {error}"
            return Result(track=pending.track, frame=pending.id, error=message, duplicate=True)

    def _is_pending_on_watch(self, result: Result) -> bool:
        """Return whether this stream's watch has yet to deliver `result`."""
        if result.source != self._source:
            return False
        return _parse_cursor(result.cursor) > _parse_cursor(self._watch_cursor)

    def _resolve_frame(self, pending: PendingFrame, result: Result) -> None:
        del self._unresolved[pending.track, pending.id]
        pending.future.set_result(result)


def _parse_cursor(cursor: str) -> list[int]:
    return [int(part) for part in cursor.split("-")]
