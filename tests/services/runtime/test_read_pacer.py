"""The leases that limit concurrent reads of large messages."""

import asyncio
import itertools

import pytest

from rangeline.services.runtime import read_pacer
from rangeline.services.runtime.read_pacer import (
    LEASE_COUNT,
    MAX_LEASE_PERIODS,
    MAX_WAITER_COUNT,
    MIN_PROGRESS_BYTES,
    ReadPacer,
)
from rangeline.shared.errors import OverloadedError


def test_each_release_admits_one_waiter_and_excess_waiters_are_rejected(monkeypatch):
    monkeypatch.setattr(read_pacer, "LEASE_PERIOD_S", 600)

    async def run_scenario():
        pacer, call_count = ReadPacer(), LEASE_COUNT + MAX_WAITER_COUNT
        calls = [asyncio.create_task(pacer.acquire_lease(lambda: 0)) for _ in range(call_count)]
        release_lease = await calls[0]
        with pytest.raises(OverloadedError, match="waiting to be read"):
            await pacer.acquire_lease(lambda: 0)
        release_lease()
        release_lease()
        await calls[LEASE_COUNT]
        await asyncio.sleep(0)
        assert sum(call.done() for call in calls) == LEASE_COUNT + 1

    asyncio.run(run_scenario())


@pytest.mark.parametrize(
    ("bytes_per_period", "expected_period_count"),
    [(MIN_PROGRESS_BYTES - 1, 1), (MIN_PROGRESS_BYTES, MAX_LEASE_PERIODS)],
)
def test_lease_is_renewed_only_with_progress_and_up_to_a_limit(
    monkeypatch, bytes_per_period, expected_period_count
):
    monkeypatch.setattr(read_pacer, "LEASE_COUNT", 1)
    monkeypatch.setattr(read_pacer, "LEASE_PERIOD_S", 0.001)
    periods = itertools.count()

    async def run_scenario():
        pacer = ReadPacer()
        await pacer.acquire_lease(lambda: next(periods) * bytes_per_period)
        await asyncio.wait_for(pacer.acquire_lease(lambda: 0), 30)

    asyncio.run(run_scenario())
    assert next(periods) - 1 == expected_period_count
