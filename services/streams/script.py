"""Loads and executes the Lua scripts in the `lua` directory."""

import hashlib
from importlib.resources import files
from typing import Any

from redis.exceptions import NoScriptError

from rangeline.services.runtime.redis_client import AsyncRedis
from rangeline.services.streams import keys
from rangeline.shared.errors import UnavailableError


class Script:
    """The script `name`.lua, preceded by the constants of `keys` and by common.lua.

    With `allow_oom`, the script also runs at Redis's memory limit. That is for scripts that lead
    to memory being freed.
    """

    def __init__(self, redis: AsyncRedis, name: str, *, allow_oom: bool = False) -> None:
        directory = files("rangeline.services.streams") / "lua"
        constants = (
            f"local {key} = '{value}'\n" for key, value in vars(keys).items() if key.isupper()
        )
        texts = ((directory / f"{part}.lua").read_text() for part in ("common", name))
        shebang = "#!lua flags=allow-oom\n" if allow_oom else ""
        self._source = "".join([shebang, *constants, *texts])
        self._digest = hashlib.sha1(self._source.encode(), usedforsecurity=False).hexdigest()
        self._redis = redis

    async def __call__(self, *arguments: str | bytes | int) -> Any:
        if denied_commands := self._redis.denied_commands:  # a script could fail halfway
            names = b", ".join(denied_commands).decode()
            raise UnavailableError(f"Redis rejects commands: NOPERM for {names}.")
        try:
            return await self._redis.call("EVALSHA", self._digest, 0, *arguments)
        except NoScriptError:  # Redis's script cache is empty after a restart
            return await self._redis.call("EVAL", self._source, 0, *arguments)
