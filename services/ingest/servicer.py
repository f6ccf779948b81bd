"""The gRPC methods of the Ingest service."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

from rangeline.protos.v1 import ingest_pb2 as pb
from rangeline.services.api.conversions import decode_chip_message, encode_result
from rangeline.services.api.status_codes import encode_error
from rangeline.services.ingest.admission import AdmissionController, Receipt
from rangeline.services.ingest.frame_requests import FrameRequest
from rangeline.services.runtime import wire
from rangeline.services.runtime.handlers import Context
from rangeline.services.runtime.prefetch import prefetch_requests
from rangeline.services.streams import FrameHeader
from rangeline.shared.errors import RangelineError


class IngestServicer:
    def __init__(self, admission: AdmissionController) -> None:
        self._admission = admission

    async def Submit(self, request: pb.SubmitRequest, context: Context) -> pb.SubmitResponse:
        batches = self._admission.admit_frames([_to_frame_request(request.frame)])
        [[receipt]] = [batch async for batch in batches]
        if isinstance(receipt, RangelineError):
            raise receipt
        return pb.SubmitResponse(receipt=_encode_receipt(request.frame, receipt))

    async def SubmitStream(
        self, requests: AsyncIterator[bytes], context: Context
    ) -> AsyncIterator[pb.SubmitStreamResponse]:
        parse = partial(wire.parse_message, pb.SubmitStreamRequest)
        async with aclosing(prefetch_requests(requests, parse)) as request_batches:
            async for request_batch in request_batches:
                frames = [frame for request in request_batch for frame in request.frames]
                pending_frames = iter(frames)
                async for batch in self._admission.admit_frames(map(_to_frame_request, frames)):
                    receipts = [_encode_receipt(next(pending_frames), receipt) for receipt in batch]
                    yield pb.SubmitStreamResponse(receipts=receipts)
                del frames, pending_frames  # an idle stream must not retain its last request

    async def EndTrack(self, request: pb.EndTrackRequest, context: Context) -> pb.EndTrackResponse:
        frame_count = await self._admission.producer.end_track(request.track, request.request_id)
        return pb.EndTrackResponse(frames=frame_count)

    async def ListDeadLetters(
        self, request: pb.ListDeadLettersRequest, context: Context
    ) -> pb.ListDeadLettersResponse:
        page = await self._admission.dead_letters.read_page(request.after)
        return pb.ListDeadLettersResponse(results=map(encode_result, page))

    async def ResubmitDeadLetter(
        self, request: pb.ResubmitDeadLetterRequest, context: Context
    ) -> pb.ResubmitDeadLetterResponse:
        header = await self._admission.resubmit_dead_letter(request.cursor)
        receipt = pb.Receipt(track=header.track, frame=header.frame)
        return pb.ResubmitDeadLetterResponse(receipt=receipt)


def _to_frame_request(frame: pb.Frame) -> FrameRequest:
    """Wrap `frame` with the current time as its accept time. Its chip is decoded later."""
    capture_time = frame.capture_time
    header = FrameHeader(
        track=frame.track,
        frame=frame.id,
        source=frame.source,
        capture_time_ns=(
            capture_time.seconds * 10**9 + capture_time.nanos
            if frame.HasField("capture_time")
            else None
        ),
        accept_time_ns=time.time_ns(),
        threshold=frame.threshold if frame.HasField("threshold") else None,
    )
    return FrameRequest(
        header=header, model=frame.model, chip_source=partial(decode_chip_message, frame.chip)
    )


def _encode_receipt(frame: pb.Frame, receipt: Receipt) -> pb.Receipt:
    return pb.Receipt(
        track=frame.track,
        frame=frame.id,
        duplicate=receipt == "duplicate",
        error=encode_error(receipt) if isinstance(receipt, RangelineError) else None,
    )
