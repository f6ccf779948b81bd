"""Configuration of the Redis server that `rangeline up` runs if `redis_url` is not set."""

import json
from importlib.resources import files
from typing import Final

from rangeline.services.cli.launcher.programs import find_program
from rangeline.services.runtime.redis_config import get_local_password, get_local_redis_directory
from rangeline.shared.files import write_atomically
from rangeline.shared.settings import Settings

PACKAGE: Final = "redis-server >=7"


def build_redis_command(settings: Settings) -> list[str]:
    """Write `redis.conf`, and return the server's command line.

    The password goes in that private file, because any local user can read a command line.
    """
    directory = get_local_redis_directory(settings)
    options = {
        "bind": "127.0.0.1",
        "port": settings.redis_port,
        "requirepass": get_local_password(settings),
        "dir": json.dumps(str(directory), ensure_ascii=False),
        "logfile": "redis.log",
        "loglevel": "warning",
        "save": '""',
        "appendonly": "yes",
        "appendfsync": settings.redis_fsync,
        "auto-aof-rewrite-min-size": "256mb",
        "maxmemory": f"{settings.redis_memory_mib}mb",
        "maxmemory-policy": "noeviction",
    }
    configuration_path = directory / "redis.conf"
    text = "".join(f"{key} {value}\n" for key, value in options.items())
    write_atomically(configuration_path, text.encode())
    start_script = files("rangeline.deploy") / "start_redis.sh"
    program = find_program("redis-server", PACKAGE)
    return ["sh", *map(str, (start_script, directory, program, configuration_path))]
