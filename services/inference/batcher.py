"""Dynamic batching without a timer: a batch consists of the requests that are already queued."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from rangeline.services.inference import metrics
from rangeline.services.inference.batch_execution import (
    BatchFunction,
    TargetResult,
    recognize_targets,
    run_with_error_isolation,
    score_entries,
)
from rangeline.services.inference.model_loader import ModelLoader
from rangeline.services.inference.targets import RecognitionTarget
from rangeline.services.runtime.metrics import STAGE_SECONDS
from rangeline.services.streams import FrameEntry
from rangeline.shared.errors import OverloadedError, RangelineError, UnavailableError
from rangeline.shared.results import Answer

_MAX_BATCH_SIZE: Final = 64
_TARGET_BATCH_DURATION_S: Final = 0.05
"""This bounds wasted work, since a call that expires during a batch is still computed."""
_MAX_INLINE_DURATION_S: Final = 0.01
"""A shorter batch runs on the event loop, because a thread handoff would cost more."""
_IDLE_ITERATION_LIMIT: Final = 6
"""The event loop iterations within which gRPC dispatches a unary call that it has received."""
_MAX_QUEUE_DELAY_S: Final = 0.5
_MAX_QUEUED_CHIPS: Final = 256


@dataclass(slots=True)
class _BatchRequest:
    """The targets that one caller contributes to a batch."""

    targets: Sequence[RecognitionTarget]
    chip_count: int
    deadline_s: float
    is_unary: bool
    future: asyncio.Future[list[TargetResult]]


class DynamicBatcher:
    """Batches the requests for one model version, with a batch size adapted to its speed."""

    def __init__(self, loader: ModelLoader) -> None:
        self.loader = loader
        self.model = loader.model
        self._seconds_per_chip: float | None = None
        """An exponential moving average; None before the first batch."""
        self._queue: deque[_BatchRequest] = deque()
        self._queued_chip_count = 0
        self._drain_task: asyncio.Task[None] | None = None

    @property
    def batch_size(self) -> int:
        """The number of chips that take about `_TARGET_BATCH_DURATION_S`."""
        chip_count = _TARGET_BATCH_DURATION_S / (self._seconds_per_chip or _TARGET_BATCH_DURATION_S)
        return max(1, min(int(chip_count), _MAX_BATCH_SIZE))

    async def recognize_targets(
        self, targets: Sequence[RecognitionTarget], deadline_s: float, *, is_unary: bool
    ) -> AsyncGenerator[TargetResult]:
        """Yield each target's result, in order. Callers are served round-robin, a batch at a time.

        If the queue is full, a unary call gets `OverloadedError` and a stream gets backpressure.
        Queued targets are skipped after cancellation, or after the monotonic time `deadline_s`.
        Expiry raises no error: the caller must cancel the generator.
        """
        if is_unary and self._is_queue_full():
            raise OverloadedError(f"too many calls are queued for {self.model.ref}. Retry shortly.")
        for batch, chip_count in self._split_into_batches(targets):
            future = asyncio.get_running_loop().create_future()
            self._queue.append(_BatchRequest(batch, chip_count, deadline_s, is_unary, future))
            self._queued_chip_count += chip_count
            self._drain_task = self._drain_task or asyncio.create_task(self._drain_queue())
            for result in await future:
                yield result

    async def compute_scores(self, entries: Sequence[FrameEntry]) -> list[bytes | RangelineError]:
        """Return the packed scores or the error of each frame in `entries`, run as one batch.

        Raises `UnavailableError` if this replica is at fault, so that another claims the entries.
        """
        outputs = await self._run_batch(score_entries, entries, len(entries))
        if isinstance(outputs[0], UnavailableError):
            raise UnavailableError(str(outputs[0]))
        return outputs

    def _is_queue_full(self) -> bool:
        delay_s = self._queued_chip_count * (self._seconds_per_chip or 0)
        return delay_s > _MAX_QUEUE_DELAY_S or self._queued_chip_count >= _MAX_QUEUED_CHIPS

    def _split_into_batches(
        self, targets: Sequence[RecognitionTarget]
    ) -> Iterator[tuple[Sequence[RecognitionTarget], int]]:
        """Yield slices of `targets` of about `batch_size` chips, each with its chip count."""
        start, chip_count, capacity = 0, 0, self.batch_size
        for end, target in enumerate(targets, 1):
            chip_count += len(target.chips)
            if chip_count >= capacity or end == len(targets):
                yield targets[start:end], chip_count
                start, chip_count, capacity = end, 0, self.batch_size

    async def _drain_queue(self) -> None:
        """Run batches and resolve their requests' futures until the queue is empty."""
        while self._queue:
            if self._queue[-1].is_unary:
                await self._wait_for_received_calls()
            if requests := self._pop_batch():
                targets = [target for request in requests for target in request.targets]
                chip_count = sum(request.chip_count for request in requests)
                results = await self._run_batch(recognize_targets, targets, chip_count)
                predictions = [result for result in results if isinstance(result, Answer)]
                metrics.record_predictions("direct", predictions)
                for request in requests:
                    if not request.future.done():
                        request.future.set_result(results[: len(request.targets)])
                    del results[: len(request.targets)]
            if self._queue:
                await asyncio.sleep(0)  # sends these responses before the next batch runs
        self._drain_task = None

    async def _wait_for_received_calls(self) -> None:
        """Yield to the event loop while gRPC dispatches, one by one, calls that it has received."""
        idle_count = 0
        while idle_count < _IDLE_ITERATION_LIMIT and self._queued_chip_count < self.batch_size:
            previous_chip_count = self._queued_chip_count
            await asyncio.sleep(0)
            idle_count = idle_count + 1 if self._queued_chip_count == previous_chip_count else 0

    def _pop_batch(self) -> list[_BatchRequest]:
        """Dequeue the requests that fit in `batch_size`, discarding expired and cancelled ones."""
        requests, capacity, now_s = list[_BatchRequest](), self.batch_size, time.monotonic()
        while self._queue and (not requests or self._queue[0].chip_count <= capacity):
            request = self._queue.popleft()
            self._queued_chip_count -= request.chip_count
            if request.deadline_s > now_s and not request.future.done():
                requests.append(request)
                capacity -= request.chip_count
        return requests

    async def _run_batch[Item, Output](
        self, function: BatchFunction[Item, Output], batch: Sequence[Item], chip_count: int
    ) -> list[Output | RangelineError]:
        """Return the output or error of `function` per item, and update the speed estimate."""
        try:
            recognizer = await self.loader.load_recognizer()
        except RangelineError as error:
            return [type(error)(str(error)) for _ in batch]

        def run_and_measure() -> list[Output | RangelineError]:
            start_s = time.perf_counter()
            outputs = run_with_error_isolation(function, recognizer, batch)
            duration_s = time.perf_counter() - start_s
            STAGE_SECONDS.labels("model").observe(duration_s)
            metrics.BATCH_SIZE.observe(len(batch))
            sample_s = duration_s / chip_count
            self._seconds_per_chip = 0.8 * (self._seconds_per_chip or sample_s) + 0.2 * sample_s
            return outputs

        if chip_count * (self._seconds_per_chip or _MAX_INLINE_DURATION_S) < _MAX_INLINE_DURATION_S:
            outputs = run_and_measure()
        else:
            outputs = await self.loader.run_in_thread(run_and_measure)
        # `to_public_error` returns the base class for unexpected errors, such as a lost device.
        if type(outputs[-1]) is RangelineError and (
            message := await self.loader.unload_if_broken(recognizer)
        ):
            return [UnavailableError(message) for _ in batch]
        return outputs
