"""One call of `Client.recognize_many`: pipelined recognition of independent targets."""

from collections.abc import Generator, Iterable
from concurrent.futures import Future
from typing import Final

from rangeline.protos.v1 import inference_pb2
from rangeline.services.api.conversions import extract_answer_fields
from rangeline.services.api.status_codes import encode_request
from rangeline.services.client.connection import Connection
from rangeline.services.client.frames import Target, write_target
from rangeline.services.client.in_flight import InFlightLimiter
from rangeline.services.client.pipeline import Pipeline
from rangeline.shared.errors import RangelineError
from rangeline.shared.read_options import Reading
from rangeline.shared.results import Answer

_INFERENCE_METHODS: Final = inference_pb2.DESCRIPTOR.services_by_name["Inference"].methods_by_name


def stream_targets(
    inference: Connection,
    targets: Iterable[Target],
    model: str,
    reading: Reading,
    threshold: float | None,
    in_flight: int,
) -> Generator[Answer]:
    """Yield a prediction per target, in order, with at most `in_flight` targets pending."""
    pipeline = Pipeline[Future[Answer], inference_pb2.RecognizeStreamResponse.Answer](
        inference, _INFERENCE_METHODS["RecognizeStream"], unpack=lambda response: response.answers
    )
    limiter = InFlightLimiter[Answer](in_flight, inference.timeout_s, pipeline)

    def send_target(target: Target) -> Future[Answer]:
        future = Future[Answer]()
        try:
            request = inference_pb2.RecognizeStreamRequest()
            write_target(target, model, reading, request.targets.add(), threshold)
            pipeline.enqueue_item(future, encode_request(request))
        except RangelineError as error:
            future.set_result(Answer(error=str(error)))
        return future

    def read_predictions() -> None:
        for future, reply in pipeline:
            error = reply.error.message if reply.HasField("error") else None
            future.set_result(Answer(**extract_answer_fields(reply.recognition), error=error))

    limiter.start_thread(read_predictions)
    try:
        yield from limiter.stream_responses(targets, send_target, pipeline.finish_sending)
    finally:
        pipeline.cancel_call()
