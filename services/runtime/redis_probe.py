"""The readiness probe: whether Redis is configured as required, and accepts writes.

The probe's script is declared as a writer, so Redis rejects it in every state in which it rejects
writes. The script modifies nothing, so it causes no fsync and no replication traffic.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Final

import redis

from rangeline.services.runtime.redis_client import AsyncRedis
from rangeline.services.runtime.redis_errors import describe_full_disk, translate_redis_error
from rangeline.shared.errors import ConflictError, UnavailableError
from rangeline.shared.settings import Settings

ACL_RULE: Final = (
    "~rangeline:* ~rq:* +@read +@write +@transaction +@connection -@dangerous "
    "+eval +evalsha +script|load +info +time"
)
"""The permissions that a Redis user needs for all services."""
_MIN_MAJOR_VERSION: Final = 7
_MIN_FREE_DISK_BYTES: Final = 1 << 20
_SCRIPT: Final = """#!lua
local denied = {}
for _, command in ipairs(ARGV) do
  local words = {}
  for word in string.gmatch(command, '%S+') do words[#words + 1] = word end
  if not redis.acl_check_cmd(unpack(words)) then denied[#denied + 1] = words[1] end
end
return denied
"""


def _expand_commands(key: str, templates: str) -> list[str]:
    """Return the comma-separated `templates`, with `key` substituted for each `$`."""
    return [template.strip().replace("$", key) for template in templates.split(",")]


# Redis does not roll back a script or a transaction, so permissions are checked in advance.
_STREAM_COMMANDS: Final = _expand_commands(
    "rangeline:1:probe",
    """EVALSHA 0 0, TIME, EXISTS $, PERSIST $, PEXPIRE $ 0, RENAME $ $, UNLINK $,
    GET $, INCR $, SET $ 0,
    HDEL $ 0, HEXISTS $ 0, HGET $ 0, HINCRBY $ 0 0, HMGET $ 0, HSET $ 0 0, HSETNX $ 0 0,
    ZADD $ 0 0, ZCOUNT $ 0 0, ZREM $ 0, ZREMRANGEBYSCORE $ 0 0,
    XACK $ 0 0, XADD $ * 0 0, XCLAIM $ 0 0 0 0, XDEL $ 0, XGROUP CREATE $ 0 0, XINFO STREAM $,
    XLEN $, XPENDING $ 0, XRANGE $ 0 0, XREAD STREAMS $ 0, XREADGROUP GROUP 0 0 STREAMS $ 0,
    XTRIM $ MAXLEN 0""",
)
_JOB_COMMANDS: Final = [
    *_expand_commands(
        "rangeline:1:probe", "MULTI, EXEC, WATCH $, GET $, SET $ 0, DEL $, ZADD $ 0 0, XADD $ * 0 0"
    ),
    *_expand_commands("rq:probe", "HSET $ 0 0, HGETALL $, RPUSH $ 0, SADD $ 0, EXPIRE $ 0"),
]


class RedisProbe:
    """The asyncio probe, which checks the commands that ingest and inference need."""

    def __init__(self, client: AsyncRedis) -> None:
        self.memory_fraction = 0.0
        """Used memory divided by `maxmemory` at the last check; 0 without a limit."""
        self._client = client
        self._run_id: str | None = None

    async def check_readiness(self) -> None:
        """Raise unless Redis can store a frame, with the errors that `probe_redis` lists."""
        try:
            lines = (await self._client.call("INFO")).decode(errors="replace").splitlines()
            info = dict(line.split(":", 1) for line in lines if ":" in line)
            if self._run_id != (run_id := info.get("run_id")):
                self._run_id = run_id
                await self._client.close()  # other connections may lead to the previous server
            limit_bytes = int(info.get("maxmemory", 0))
            self.memory_fraction = int(info["used_memory"]) / limit_bytes if limit_bytes else 0.0
            _check_server(info, self._client.settings)
            denied_commands = await self._client.call("EVAL", _SCRIPT, 0, *_STREAM_COMMANDS)
            self._client.denied_commands = denied_commands
            _check_permissions(denied_commands)
        except UnavailableError as error:
            if isinstance(error.__context__, redis.exceptions.NoPermissionError):
                raise _build_acl_error(str(error.__context__)) from None
            raise


def probe_redis(client: redis.Redis, settings: Settings) -> None:
    """Raise unless Redis can store a job.

    A wrong version, mode, eviction policy or ACL raises `ConflictError`. The memory limit raises
    `OverloadedError`, and any other outage `UnavailableError`.
    """
    untyped_client: Any = client
    try:
        _check_server(untyped_client.info(), settings)
        _check_permissions(untyped_client.eval(_SCRIPT, 0, *_JOB_COMMANDS))
    except redis.exceptions.NoPermissionError as error:
        raise _build_acl_error(str(error)) from None
    except redis.RedisError as error:
        raise translate_redis_error(error) from None


def _check_server(info: Mapping[str, Any], settings: Settings) -> None:
    """Check the version, mode and eviction policy in the INFO reply `info`, and the local disk."""
    version = str(info["redis_version"])
    if int(version.partition(".")[0]) < _MIN_MAJOR_VERSION:
        raise ConflictError(
            f"Redis has version {version}, but {_MIN_MAJOR_VERSION}.0 or later is required. "
            "Upgrade it, or set RANGELINE_REDIS_URL to another server."
        )
    if int(info.get("cluster_enabled", 0)):
        raise ConflictError(
            "Redis runs in cluster mode, which is not supported. "
            "Set RANGELINE_REDIS_URL to a server with cluster-enabled no."
        )
    if int(info.get("maxmemory", 0)) and info["maxmemory_policy"] != "noeviction":
        raise ConflictError(
            f"Redis has maxmemory-policy {info['maxmemory_policy']}, so it may silently drop "
            "frames, tracks and jobs. Set it to noeviction."
        )
    if reason := describe_full_disk(settings, _MIN_FREE_DISK_BYTES):
        raise UnavailableError(f"Redis cannot persist writes: {reason}")


def _check_permissions(denied_commands: Sequence[bytes]) -> None:
    if denied_commands:
        raise _build_acl_error(f"NOPERM for {b', '.join(denied_commands).decode()}")


def _build_acl_error(reason: str) -> ConflictError:
    return ConflictError(
        f"Redis's ACL denies required commands or keys ({reason}). "
        f"Grant the user in RANGELINE_REDIS_URL this rule: {ACL_RULE}"
    )
