"""The synchronous and asyncio Redis clients. Both have the same timeouts, and neither retries.

A retry after a lost reply would execute a command twice, so callers retry idempotent commands.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Final

import hiredis
import redis
import redis.asyncio
from redis.asyncio.connection import AbstractConnection

from rangeline.services.runtime.redis_config import get_redis_url
from rangeline.services.runtime.redis_errors import (
    add_disk_reason,
    is_failover_error,
    translate_redis_error,
)
from rangeline.shared.errors import RangelineError
from rangeline.shared.settings import Settings

BLOCK_MS: Final = 1000
"""The timeout of a blocking stream read. `_REPLY_TIMEOUT_S` must be longer."""

_OPTIONS: Final[dict[str, Any]] = {"socket_connect_timeout": 2, "protocol": 2}
"""Callers expect replies in the RESP2 format."""
_REPLY_TIMEOUT_S: Final = 10
_MAX_CONNECTIONS: Final = 256
_MAX_UNCHECKED_IDLE_S: Final = 0.1
"""A connection that has been idle for longer is checked, since Redis may have closed it."""


def connect_redis(settings: Settings) -> redis.Redis:
    """Return a synchronous client that connects lazily, and reconnects after a failover."""
    pool = _FailoverPool.from_url(
        get_redis_url(settings), settings=settings, socket_timeout=_REPLY_TIMEOUT_S, **_OPTIONS
    )
    return redis.Redis.from_pool(pool)


def connect_async_redis(settings: Settings) -> AsyncRedis:
    """Return an asyncio client that connects lazily, and reconnects after a failover."""
    return AsyncRedis(settings)


class _FailoverPool(redis.ConnectionPool):
    """A pool that replaces all of its connections when one of them detects a failover."""

    def __init__(self, settings: Settings, **options: Any) -> None:
        super().__init__(**options)
        self._settings = settings
        pool, transport_class = self, self.connection_class

        class Connection(transport_class):  # type: ignore[misc, valid-type]
            def read_response(self, *args: Any, **kwargs: Any) -> Any:
                try:
                    return super().read_response(*args, **kwargs)
                except redis.RedisError as error:
                    if is_failover_error(error):
                        # A pipeline may have replies left to read, so those in use close later.
                        pool.update_active_connections_for_reconnect()
                        pool.disconnect(inuse_connections=False)
                    raise

        self.connection_class = Connection

    def get_connection(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().get_connection(*args, **kwargs)
        except redis.ConnectionError as error:
            raise add_disk_reason(error, self._settings) from None


class AsyncRedis:
    """A pool of redis-py's asyncio connections that returns raw RESP2 replies.

    Measured with redis-py 8.2 and a 16 KiB EVALSHA, a command takes 66 µs of CPU time here, and 104
    to 119 µs through `redis.asyncio.Redis`, depending on the pool. An unbatched frame needs four
    commands, so that client would add about a fifth to the 900 µs that a frame costs the servers.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.denied_commands: list[bytes] = []
        """The required commands that the ACL denied at the last readiness probe."""
        self._pool = redis.asyncio.ConnectionPool.from_url(
            get_redis_url(settings), socket_timeout=None, **_OPTIONS
        )
        self._create_connection: Callable[[], AbstractConnection] = self._pool.make_connection
        self._semaphore = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._idle: list[tuple[AbstractConnection, float]] = []
        """Each idle connection, with the monotonic time of its last use."""

    async def call(self, *command: Any) -> Any:
        """Return the reply to `command`.

        An outage raises `UnavailableError`, and the memory limit `OverloadedError`. An error in
        the command itself, such as NOSCRIPT or NOGROUP, raises redis-py's exception.
        """
        try:
            try:
                async with asyncio.timeout(_REPLY_TIMEOUT_S), self._semaphore:
                    return await self._send_request(hiredis.pack_command(command))
            except TimeoutError:
                raise redis.TimeoutError(f"no reply in {_REPLY_TIMEOUT_S} s") from None
            except RuntimeError as error:  # uvloop raises this for a socket that has just closed
                raise redis.ConnectionError(str(error)) from None
        except redis.RedisError as error:
            if is_failover_error(error):
                await self.close()
            if type(translate_redis_error(error)) is RangelineError:
                raise
            raise translate_redis_error(add_disk_reason(error, self.settings)) from None

    async def close(self) -> None:
        """Close idle connections, and each busy one after its reply. A later call reconnects."""
        idle, self._idle = self._idle, []
        for connection, _ in idle:
            await connection.disconnect(nowait=True)

    async def _send_request(self, request: bytes) -> Any:
        """Send the packed `request` on an idle or a new connection, and return its reply."""
        idle = self._idle
        connection, last_use_s = idle.pop() if idle else (self._create_connection(), 0)
        try:
            if time.monotonic() > last_use_s + _MAX_UNCHECKED_IDLE_S:
                await self._pool.ensure_connection(connection)
            await connection.send_packed_command(request)
            return await connection.read_response()
        finally:  # a failed or cancelled connection closes itself, so it holds no unread reply
            if idle is self._idle:
                idle.append((connection, time.monotonic()))
            else:
                await connection.disconnect(nowait=True)
