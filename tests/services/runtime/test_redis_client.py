"""Connections to a real Redis."""

import asyncio
from unittest.mock import patch

import pytest
import redis
import uvloop

from rangeline.services.runtime import redis_client
from rangeline.services.runtime.redis_client import connect_async_redis
from rangeline.services.runtime.redis_config import get_redis_address
from rangeline.shared.errors import UnavailableError
from rangeline.shared.settings import Settings


def run_with_client(redis_url, check_client):
    """Await `check_client(client)` on uvloop, as the services run."""

    async def run_check():
        client = connect_async_redis(Settings(redis_url=redis_url))
        await check_client(client)
        await client.close()

    uvloop.run(run_check())


def test_socket_closed_before_a_write_is_an_outage(redis_url, monkeypatch):
    monkeypatch.setattr(redis_client, "_MAX_UNCHECKED_IDLE_S", 60)

    async def check_client(client):
        await client.call("PING")
        [(connection, _)] = client._idle
        connection._writer.transport.abort()
        await asyncio.sleep(0)
        with pytest.raises(UnavailableError):
            await client.call("PING")
        assert await client.call("PING") == b"PONG"

    run_with_client(redis_url, check_client)


def test_idle_connection_closed_by_redis_is_replaced_transparently(redis_url):
    async def check_client(client):
        client_id = await client.call("CLIENT", "ID")
        redis.Redis.from_url(redis_url).client_kill_filter(client_id)
        await asyncio.sleep(2 * redis_client._MAX_UNCHECKED_IDLE_S)
        assert await client.call("CLIENT", "ID") != client_id

    run_with_client(redis_url, check_client)


def test_rejected_write_raises_unavailable_with_the_reason(redis_url):
    async def check_client(client):
        await client.call("CONFIG", "SET", "min-replicas-to-write", 1)
        try:
            with pytest.raises(UnavailableError, match="replicas"):
                await client.call("EVAL", "redis.call('DEL', 'nothing')", 0)
        finally:
            await client.call("CONFIG", "SET", "min-replicas-to-write", 0)

    run_with_client(redis_url, check_client)


def test_wrong_password_is_named_in_the_error(redis_url):
    async def check_client(client):
        with pytest.raises(UnavailableError, match="password"):
            await client.call("PING")

    run_with_client(
        f"redis://nobody:wrong@{get_redis_address(Settings(redis_url=redis_url))}", check_client
    )


def test_reply_to_a_cancelled_call_reaches_no_other_call(redis_url):
    async def check_client(client):
        blocking_command = "BLPOP", "nothing", "0.3"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.call(*blocking_command), 0.05)
        assert await client.call("ECHO", "second") == b"second"
        with patch.object(redis_client, "_REPLY_TIMEOUT_S", 0.05), pytest.raises(UnavailableError):
            await client.call(*blocking_command)
        assert await client.call("ECHO", "second") == b"second"

    run_with_client(redis_url, check_client)
