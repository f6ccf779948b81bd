"""The gRPC service `Inference`: direct recognition, and retrieval of frame results."""

import math
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Final

from rangeline.protos.v1 import inference_pb2 as pb
from rangeline.services.api.conversions import encode_result, write_recognition
from rangeline.services.api.status_codes import encode_error
from rangeline.services.inference.batch_execution import TargetResult
from rangeline.services.inference.model_cache import ModelCache
from rangeline.services.inference.targets import RecognitionTarget, TargetReader, parse_target
from rangeline.services.runtime.handlers import Context, get_deadline_s
from rangeline.services.runtime.prefetch import prefetch_requests
from rangeline.services.streams import ResultReader
from rangeline.shared.errors import RangelineError

_CURSOR_INTERVAL_S: Final = 1.0


class InferenceServicer:
    def __init__(self, model_cache: ModelCache, result_reader: ResultReader) -> None:
        self._model_cache = model_cache
        self._result_reader = result_reader

    async def Recognize(
        self, request: pb.RecognizeRequest, context: Context
    ) -> pb.RecognizeResponse:
        target = parse_target(request)
        batcher = self._model_cache.get_batcher(target.model)
        results = batcher.recognize_targets([target], get_deadline_s(context), is_unary=True)
        [result] = [result async for result in results]
        if isinstance(result, RangelineError):
            raise result
        write_recognition(result, (response := pb.RecognizeResponse()).recognition)
        return response

    async def RecognizeStream(
        self, requests: AsyncIterator[bytes], context: Context
    ) -> AsyncIterator[pb.RecognizeStreamResponse]:
        deadline_s = get_deadline_s(context)
        async with aclosing(
            prefetch_requests(requests, TargetReader().read_targets)
        ) as request_batches:
            async for request_batch in request_batches:
                results = self._recognize_by_model(request_batch, deadline_s)
                for targets in request_batch:
                    yield _encode_stream_response(
                        [await anext(results[target.model]) for target in targets]
                    )
                    targets.clear()  # an idle stream must not retain its last request
                while results:
                    await results.popitem()[1].aclose()

    async def Watch(
        self, request: pb.WatchRequest, context: Context
    ) -> AsyncIterator[pb.WatchResponse]:
        track, source = request.track, request.source
        if request.from_start:
            start = await self._result_reader.get_oldest_cursor(track)
        else:
            start = request.after or await self._result_reader.get_newest_cursor()
        sent_s, sent_cursor = -math.inf, None
        async for page, cursor in self._result_reader.follow_results(start):
            matches = [
                result
                for result in page
                if track in ("", result.track) and source in ("", result.source)
            ]
            if matches or (
                cursor != sent_cursor and time.monotonic() > sent_s + _CURSOR_INTERVAL_S
            ):
                yield pb.WatchResponse(results=map(encode_result, matches), cursor=cursor)
                sent_s, sent_cursor = time.monotonic(), cursor

    async def GetResult(
        self, request: pb.GetResultRequest, context: Context
    ) -> pb.GetResultResponse:
        result = await self._result_reader.find_result(request.track, request.frame)
        return pb.GetResultResponse(result=encode_result(result))

    def _recognize_by_model(
        self, requests: Sequence[Sequence[RecognitionTarget]], deadline_s: float
    ) -> dict[str, AsyncGenerator[TargetResult]]:
        """Group the targets of `requests` by model, and return each model's lazy results."""
        targets, results = defaultdict(list), {}
        for request in requests:
            for target in request:
                targets[target.model].append(target)
        for model, model_targets in targets.items():
            try:
                batcher = self._model_cache.get_batcher(model)
                results[model] = batcher.recognize_targets(
                    model_targets, deadline_s, is_unary=False
                )
            except RangelineError as error:
                results[model] = _generate_errors(error)
        return results


async def _generate_errors(error: RangelineError) -> AsyncGenerator[TargetResult]:
    while True:
        yield error


def _encode_stream_response(results: Sequence[TargetResult]) -> pb.RecognizeStreamResponse:
    response = pb.RecognizeStreamResponse()
    answers = response.answers
    for result in results:
        if isinstance(result, RangelineError):
            answers.add(error=encode_error(result))
        else:
            write_recognition(result, answers.add().recognition)
    return response
