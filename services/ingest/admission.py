"""Admission control: queues frames within the limits on backlog, live tracks and Redis memory."""

import itertools
import logging
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Final, Literal

from prometheus_client import Counter

from rangeline.services.api import metric_names
from rangeline.services.ingest.frame_requests import (
    FrameRequest,
    preprocess_requests,
    resolve_models,
)
from rangeline.services.runtime.metrics import STAGE_SECONDS
from rangeline.services.runtime.redis_client import AsyncRedis
from rangeline.services.runtime.redis_probe import RedisProbe
from rangeline.services.streams import (
    DeadLetterQueue,
    FrameHeader,
    FrameProducer,
    PreprocessedFrame,
)
from rangeline.shared.errors import OverloadedError, RangelineError
from rangeline.shared.models import ModelRef, ModelStore, StoredModel
from rangeline.shared.settings import Settings

type Receipt = Literal["accepted", "duplicate"] | RangelineError

_BATCH_SIZE: Final = 64
"""The frames per script call, which blocks Redis for its duration."""
_MEMORY_RESERVE: Final = 0.2
"""The fraction of Redis's memory limit that frames may not use, reserved for results and jobs."""
_FULL_BACKLOG_TTL_S: Final = 0.05
"""How long a full backlog is cached, so that excess frames are rejected before preprocessing."""

_log = logging.getLogger(__name__)
_FRAMES = Counter(metric_names.FRAMES, "Frames submitted to ingest.", ["outcome"])
_OUTCOME_COUNTERS: Final = {
    outcome: _FRAMES.labels(outcome) for outcome in ("accepted", "duplicate", "invalid", "refused")
}


class AdmissionController:
    """Preprocesses and queues frames, and applies backpressure when a limit is reached."""

    def __init__(self, redis: AsyncRedis, settings: Settings) -> None:
        self.producer = FrameProducer(redis, settings)
        self.dead_letters = DeadLetterQueue(redis)
        self._probe = RedisProbe(redis)
        self._store = ModelStore(settings.models_directory)
        self._is_memory_low = False
        self._full_until_s: dict[StoredModel, float] = {}
        self._limit_messages = {
            "backlog": f"{settings.max_backlog:,} frames of this model await inference",
            "tracks": f"{settings.max_tracks:,} tracks are alive; end those that are finished",
            "memory": f"Redis is nearly out of memory (over {1 - _MEMORY_RESERVE:.0%} in use)",
        }

    async def check_readiness(self) -> None:
        """Raise if the state of Redis prevents accepting a frame."""
        try:
            await self._probe.check_readiness()
        finally:
            self._is_memory_low = self._probe.memory_fraction > 1 - _MEMORY_RESERVE
        if self._is_memory_low:
            raise OverloadedError(f"{self._limit_messages['memory']}.")

    async def admit_frames(self, requests: Iterable[FrameRequest]) -> AsyncIterator[list[Receipt]]:
        """Preprocess and queue `requests`, and yield their receipts in order, a batch at a time.

        At a limit this raises `OverloadedError` and accepts no later frame, which preserves the
        order of each track.
        """
        requests, pending, stop_status = iter(requests), list[FrameRequest](), None
        while pending := pending + list(itertools.islice(requests, _BATCH_SIZE - len(pending))):
            receipts, stop_status = await self._admit_batch(
                pending, bypass_cache=stop_status == "stale"
            )
            if receipts:
                _count_outcomes(receipts)
                yield receipts
            pending = pending[len(receipts) :]
            if stop_status in self._limit_messages:
                raise self._reject_frames(stop_status, len(pending))

    async def resubmit_dead_letter(self, cursor: str) -> FrameHeader:
        """Queue the dead letter at `cursor` as a new frame, delete it, and return its header."""
        result, dead_letter = await self.dead_letters.find_entry(cursor)
        model = self._store.open_model(str(ModelRef(result.model, result.version)), in_use=True)
        status = "stale"
        while status == "stale":
            frame = await self.dead_letters.build_retry_frame(dead_letter, model, time.time_ns())
            [status] = await self.producer.accept_frames([frame])
        if status in self._limit_messages:
            raise self._reject_frames(status, 1)
        _OUTCOME_COUNTERS[status].inc()
        await self.dead_letters.delete_entry(cursor)
        return frame.header

    def _reject_frames(self, limit: str, frame_count: int) -> OverloadedError:
        """Count `frame_count` frames as rejected, and return the error for the reached `limit`."""
        _OUTCOME_COUNTERS["refused"].inc(frame_count)
        return OverloadedError(f"{self._limit_messages[limit]}. Send the frame again shortly.")

    async def _admit_batch(
        self, requests: Sequence[FrameRequest], *, bypass_cache: bool
    ) -> tuple[list[Receipt], str | None]:
        """Return the receipts of a prefix of `requests`, and the status that stopped the rest."""
        if self._is_memory_low:
            return [], "memory"
        if not (frames := await self._preprocess_batch(requests, bypass_cache=bypass_cache)):
            return [], "backlog"
        started_s = time.perf_counter()
        statuses = iter(
            await self.producer.accept_frames(
                [frame for frame in frames if isinstance(frame, PreprocessedFrame)]
            )
        )
        STAGE_SECONDS.labels("accept").observe(time.perf_counter() - started_s)

        receipts: list[Receipt] = []
        for request, frame in zip(requests, frames, strict=False):
            if isinstance(frame, RangelineError):
                _log.info("invalid frame", extra=request.header.log_fields | {"reason": str(frame)})
                receipts.append(frame)
            elif (status := next(statuses)) == "accepted" or status == "duplicate":
                receipts.append(status)
            else:
                if status == "backlog":
                    self._full_until_s[frame.model] = time.monotonic() + _FULL_BACKLOG_TTL_S
                return receipts, status
        return receipts, None

    async def _preprocess_batch(
        self, requests: Sequence[FrameRequest], *, bypass_cache: bool
    ) -> list[PreprocessedFrame | RangelineError]:
        """Preprocess a prefix of `requests` for the models that their tracks are pinned to.

        Unless `bypass_cache` is set, the cached pins are tried first; Redis reports a stale one.
        They are fetched again before any frame is rejected.
        """
        tracks = {request.header.track for request in requests}
        if not bypass_cache and (pinned := self.producer.get_cached_pinned_models(tracks)):
            frames = self._preprocess_with_pins(requests, pinned)
            if frames and all(isinstance(frame, PreprocessedFrame) for frame in frames):
                return frames
        return self._preprocess_with_pins(requests, await self.producer.fetch_pinned_models(tracks))

    def _preprocess_with_pins(
        self, requests: Sequence[FrameRequest], pinned: Mapping[str, str]
    ) -> list[PreprocessedFrame | RangelineError]:
        """Preprocess `requests` up to the first whose model's backlog is known to be full."""
        started_s = time.perf_counter()
        models = itertools.takewhile(
            self._has_capacity, resolve_models(requests, pinned, self._store)
        )
        if frames := preprocess_requests(requests, list(models), pinned):
            STAGE_SECONDS.labels("front_end").observe(time.perf_counter() - started_s)
        return frames

    def _has_capacity(self, model: StoredModel | RangelineError) -> bool:
        if isinstance(model, RangelineError):
            return True  # its frame gets an error receipt and is not queued
        return self._full_until_s.get(model, 0) < time.monotonic()


def _count_outcomes(receipts: Sequence[Receipt]) -> None:
    outcomes = [receipt if isinstance(receipt, str) else "invalid" for receipt in receipts]
    for outcome in set(outcomes):
        _OUTCOME_COUNTERS[outcome].inc(outcomes.count(outcome))
