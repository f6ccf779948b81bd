"""Classifies redis-py's exceptions as outages, overload, failovers or faulty commands."""

import shutil
from contextlib import suppress
from typing import Final

import redis

from rangeline.shared.errors import OverloadedError, RangelineError, UnavailableError
from rangeline.shared.settings import Settings

REDIS_OUTAGE_ERRORS: Final = (redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError)

_FAILOVER_CODES: Final = frozenset({"READONLY", "MASTERDOWN", "UNBLOCKED"})
"""Replies of a server that is not the primary. UNBLOCKED ends a blocking read on demotion."""
_OUTAGE_CODES: Final = _FAILOVER_CODES | {"BUSY", "LOADING", "MISCONF", "NOPERM", "NOREPLICAS"}
_OUTAGE_MESSAGES: Final = (
    "ACL failure in script",
    "The user executing the script",
    "Transaction discarded because of",
)
"""Outages that Redis reports under a generic code: NOPERM in a script, and any at EXEC."""
_LOW_DISK_BYTES: Final = 32 << 20
"""With less free space, a full disk is reported as the reason why the local Redis is down."""


def translate_redis_error(error: redis.RedisError) -> RangelineError:
    """Convert a redis-py exception into an error whose message includes Redis's reason.

    The result is an `UnavailableError` or an `OverloadedError` if the same command can succeed
    later, and a plain `RangelineError` if the command itself is at fault.
    """
    # A pipeline prefixes the reason with the command's arguments, which may hold user data.
    reason = str(error).rpartition("of pipeline caused error: ")[2].rstrip(".")
    if error.status_code and not reason.startswith(error.status_code):
        reason = f"{error.status_code} {reason}"
    if isinstance(error, redis.AuthenticationError):
        return UnavailableError(
            "Redis rejects the server's user name or password. Check its RANGELINE_REDIS_URL."
        )
    if isinstance(error, redis.OutOfMemoryError):
        return OverloadedError(f"Redis is out of memory: {reason}.")
    if error.status_code in _OUTAGE_CODES or any(text in reason for text in _OUTAGE_MESSAGES):
        return UnavailableError(f"Redis rejects commands: {reason}.")
    if isinstance(error, redis.ConnectionError | redis.TimeoutError | redis.InvalidResponse):
        return UnavailableError(f"Redis cannot be reached: {reason}.")
    return RangelineError(f"Redis returned an error: {reason}.")


def describe_full_disk(settings: Settings, min_free_bytes: int) -> str | None:
    """Return a message if the local Redis's disk has less than `min_free_bytes` free."""
    if settings.redis_url is None:
        with suppress(OSError):
            free_bytes = shutil.disk_usage(settings.home_directory / "redis").free
            if free_bytes < min_free_bytes:
                return (
                    f"the disk that holds {settings.home_directory} is full "
                    f"({free_bytes >> 20} MiB free). Free space on it."
                )
    return None


def add_disk_reason(error: redis.RedisError, settings: Settings) -> redis.RedisError:
    """Name a full disk as the cause of a lost connection: Redis exits if it cannot fsync."""
    is_disconnect = type(error) is redis.ConnectionError
    if is_disconnect and (reason := describe_full_disk(settings, _LOW_DISK_BYTES)):
        return redis.ConnectionError(reason)
    return error


def is_failover_error(error: redis.RedisError) -> bool:
    """Return whether open connections may lead to a demoted or dead primary."""
    return error.status_code in _FAILOVER_CODES or isinstance(error, redis.TimeoutError)
