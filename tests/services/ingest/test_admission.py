"""Batches of which admission control can decide only a prefix."""

import asyncio

import msgspec
import pytest

from rangeline.services.ingest.admission import AdmissionController
from rangeline.services.ingest.frame_requests import FrameRequest
from rangeline.services.runtime.redis_client import connect_async_redis
from rangeline.services.streams import FrameHeader
from rangeline.shared.errors import ConflictError, OverloadedError
from rangeline.shared.readers import read_chip


@pytest.fixture
def admit_frames(settings, files):
    """A function that submits one frame of a track per model name, with `max_backlog=2`."""
    chip, redis = read_chip(files[0]).chip, connect_async_redis(settings)
    admission = AdmissionController(redis, msgspec.structs.replace(settings, max_backlog=2))

    def build_request(index, model):
        header = FrameHeader(track="t", frame=str(index), accept_time_ns=1)
        return FrameRequest(header=header, model=model, chip_source=lambda _: chip)

    async def collect_receipts(models):
        requests = [build_request(index, model) for index, model in enumerate(models)]
        return [receipt async for batch in admission.admit_frames(requests) for receipt in batch]

    with asyncio.Runner() as runner:
        yield lambda *models: runner.run(collect_receipts(models))
        runner.run(redis.close())


def test_cached_full_backlog_is_rejected_again(admit_frames, monkeypatch):
    monkeypatch.setattr("rangeline.services.ingest.admission._FULL_BACKLOG_TTL_S", 600)
    for _ in range(2):
        with pytest.raises(OverloadedError, match="await inference"):
            admit_frames("rlat", "rlat", "rlat")


def test_model_conflict_in_a_new_track_affects_only_its_frame(admit_frames):
    first, conflicting, last = admit_frames("rlat", "sarnet", "rlat")
    assert first == last == "accepted"
    assert isinstance(conflicting, ConflictError)
