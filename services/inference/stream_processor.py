"""Processing of the frames that ingest has queued, with one worker task per model version."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Final

import redis

from rangeline.services.inference import metrics
from rangeline.services.inference.model_cache import ModelCache
from rangeline.services.inference.track_results import (
    build_error_results,
    build_results,
    get_previous_frame_count,
)
from rangeline.services.runtime.metrics import STAGE_SECONDS, set_backlogs
from rangeline.services.runtime.redis_client import AsyncRedis
from rangeline.services.runtime.redis_probe import RedisProbe
from rangeline.services.streams import (
    FrameConsumer,
    FrameEntry,
    FrameOutcome,
    QueueRegistry,
    ResultReader,
)
from rangeline.shared.errors import OverloadedError, RangelineError, UnavailableError
from rangeline.shared.models import StoredModel
from rangeline.shared.results import Result
from rangeline.shared.settings import Settings

MAX_DELIVERIES: Final = 5
_HEARTBEAT_INTERVAL_S: Final = 1.0
_RETRY_DELAY_S: Final = 0.2
_PURGE_INTERVAL_S: Final = 60.0
_RETRYABLE_ERRORS: Final = UnavailableError, OverloadedError

_log = logging.getLogger(__name__)


class StreamProcessor:
    """Runs a worker for each model version that has a queue, and periodic maintenance."""

    def __init__(
        self,
        redis: AsyncRedis,
        model_cache: ModelCache,
        result_reader: ResultReader,
        settings: Settings,
    ) -> None:
        self._redis = redis
        self._model_cache = model_cache
        self._result_reader = result_reader
        self._settings = settings
        self._queues = QueueRegistry(redis)
        self._probe = RedisProbe(redis)
        self._workers: dict[str, _QueueWorker] = {}

    async def process_queues(self, stopping: asyncio.Event) -> None:
        """Process all queues until `stopping` is set, then complete the batches in flight."""
        async with asyncio.TaskGroup() as tasks:
            purge_task = tasks.create_task(_run_repeatedly(self._purge_removed_models))
            await _run_repeatedly(
                partial(self._reconcile_workers, tasks, stopping), until=stopping.is_set
            )
            purge_task.cancel()

    async def check_redis(self) -> None:
        """Expire old results and measure the backlog, then raise if Redis rejects writes."""
        with suppress(*_RETRYABLE_ERRORS):  # the probe reports an outage
            set_backlogs(await self._queues.get_backlogs())
            await self._result_reader.expire_results()
        try:
            await self._probe.check_readiness()
        finally:
            metrics.REDIS_MEMORY.set(self._probe.memory_fraction)

    async def _reconcile_workers(self, tasks: asyncio.TaskGroup, stopping: asyncio.Event) -> None:
        """Start and stop workers to match the registered queues, then wait for a new queue."""
        refs = await self._queues.list_model_refs()
        for ref in self._workers.keys() - refs:
            self._workers.pop(ref).should_stop = True
        for ref in refs - self._workers.keys():
            consumer = FrameConsumer(self._redis, ref, self._settings)
            self._workers[ref] = _QueueWorker(ref, consumer, self._model_cache)
            tasks.create_task(self._workers[ref].process_queue(stopping))
        await self._queues.wait_for_new_queue()

    async def _purge_removed_models(self) -> None:
        """Delete the files of removed versions that have no queue, then sleep for an interval."""
        in_use = await self._queues.get_backlogs()
        await asyncio.to_thread(self._model_cache.store.purge_removed_models, in_use)
        await asyncio.sleep(_PURGE_INTERVAL_S)


async def _run_repeatedly(
    step: Callable[[], Awaitable[None]], until: Callable[[], bool] = lambda: False
) -> None:
    """Run `step` until `until` returns true, with a delay after each Redis error."""
    while not until():
        try:
            await step()
        except _RETRYABLE_ERRORS:
            await asyncio.sleep(_RETRY_DELAY_S)  # the readiness check reports it, once
        except redis.ResponseError as error:
            if not str(error).startswith("NOGROUP"):  # the queue has expired
                _log.error("Redis rejected a command", extra={"reason": str(error)})
            await asyncio.sleep(_RETRY_DELAY_S)


class _QueueWorker:
    """Reads the queue of one model version, scores its frames and publishes their results."""

    def __init__(self, ref: str, consumer: FrameConsumer, model_cache: ModelCache) -> None:
        self.should_stop = False
        self._ref, self._consumer, self._model_cache = ref, consumer, model_cache
        self._batch_size = 1
        self._next_stale_claim_s = 0.0
        self._in_flight_entries: Sequence[FrameEntry] = ()
        self._was_interrupted = False

    async def process_queue(self, stopping: asyncio.Event) -> None:
        """Process batches, and renew their claims, until `should_stop` or `stopping` is set."""
        async with asyncio.TaskGroup() as tasks:
            heartbeat = tasks.create_task(_run_repeatedly(self._send_heartbeat))
            await _run_repeatedly(
                self._process_batch, until=lambda: self.should_stop or stopping.is_set()
            )
            heartbeat.cancel()

    async def _send_heartbeat(self) -> None:
        """After one heartbeat interval, renew the claims on the entries that are being scored."""
        await asyncio.sleep(_HEARTBEAT_INTERVAL_S)
        if self._in_flight_entries:
            await self._consumer.renew_claims(self._in_flight_entries)

    async def _process_batch(self) -> None:
        """Fetch one batch of entries, score it, and publish the results that it unblocks."""
        await self._model_cache.health.require_can_consume(self._ref)
        with self._detect_outage():
            if not (entries := await self._fetch_entries()):
                return
        queue_delay_s = (time.time_ns() - entries[0].header.accept_time_ns) / 1e9
        STAGE_SECONDS.labels("queue").observe(queue_delay_s)
        scores: Sequence[bytes | RangelineError]
        try:
            model = self._model_cache.store.open_model(self._ref, in_use=True)
        except RangelineError as error:
            scores = [error] * len(entries)
            result_builder = partial(build_error_results, self._ref, error)
            needs_previous_scores = False
        else:
            scores = await self._compute_scores(model, entries)
            result_builder = partial(build_results, model)
            needs_previous_scores = get_previous_frame_count(model.manifest) > 0
        outcomes = list(map(_build_outcome, entries, scores, strict=True))
        start_s = time.perf_counter()
        with self._detect_outage():
            results = await self._consumer.publish_results(
                entries, outcomes, result_builder, needs_previous_scores=needs_previous_scores
            )
        STAGE_SECONDS.labels("publish").observe(time.perf_counter() - start_s)
        _report_results(results)

    @contextmanager
    def _detect_outage(self) -> Iterator[None]:
        """Record a Redis outage in this block, so that the next fetch reclaims its entries."""
        try:
            yield
        except _RETRYABLE_ERRORS:
            self._was_interrupted = True
            raise

    async def _fetch_entries(self) -> list[FrameEntry]:
        """Return the entries that an outage interrupted, or else stale ones, or else new ones."""
        if self._was_interrupted:
            self._was_interrupted = False
            return await self._consumer.reclaim_entries()
        if time.monotonic() >= self._next_stale_claim_s:
            if stale_entries := await self._consumer.claim_stale_entries(self._batch_size):
                return stale_entries
            self._next_stale_claim_s = time.monotonic() + _HEARTBEAT_INTERVAL_S
        return await self._consumer.read_entries(self._batch_size)

    async def _compute_scores(
        self, model: StoredModel, entries: Sequence[FrameEntry]
    ) -> Sequence[bytes | RangelineError]:
        """Return each entry's packed scores or error. One past `MAX_DELIVERIES` is not run."""
        if entries[0].delivery_count > MAX_DELIVERIES:  # such an entry is always claimed alone
            return [RangelineError(f"inference stopped {MAX_DELIVERIES} times on this frame.")]
        batcher, self._in_flight_entries = self._model_cache.get_model_batcher(model), entries
        try:
            return await batcher.compute_scores(entries)
        finally:
            self._in_flight_entries, self._batch_size = (), batcher.batch_size


def _build_outcome(entry: FrameEntry, scores: bytes | RangelineError) -> FrameOutcome:
    if isinstance(scores, RangelineError):
        return FrameOutcome(entry_id=entry.id, header=entry.header, error=str(scores))
    return FrameOutcome(entry_id=entry.id, header=entry.header, scores=scores)


def _report_results(results: Sequence[Result]) -> None:
    """Record the metrics of published `results`, and log those that are dead letters."""
    metrics.record_predictions("stream", [result for result in results if result.error is None])
    now_ns = time.time_ns()
    for result in results:
        metrics.FRAME_SECONDS.observe((now_ns - (result.accept_time_ns or now_ns)) / 1e9)
        if result.error is not None:
            metrics.DEAD_FRAMES.inc()
            fields = {"track": result.track, "frame": result.frame, "reason": result.error}
            _log.error("dead letter", extra=fields)
