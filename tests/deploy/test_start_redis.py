"""Redis, started as `up` and compose start it, on an append-only file that a power failure tore."""

import subprocess

import pytest
import redis

from rangeline.services.cli.launcher.local_redis import build_redis_command
from support.harness import create_settings, run_local_redis

VALUES = {b"first": b"line\nbreak", b"last": bytes(5000)}
COMMAND = b"*3\r\n$3\r\nSET\r\n$5\r\nextra\r\n$4\r\n\0\n\0\0\r\n"
ZEROS = bytes(4096)


@pytest.fixture
def settings(tmp_path):
    settings = create_settings(tmp_path / "a home")
    with run_local_redis(settings) as (url, _), redis.Redis.from_url(url) as client:
        client.mset(VALUES)
    return settings


def append_to_aof(settings, data):
    [path] = settings.home_directory.glob("redis/appendonlydir/*.incr.aof")
    with path.open("ab") as file:
        file.write(data)
    return path


def test_every_complete_command_survives_a_zero_filled_tail(settings, capfd):
    for length in 0, 1, 4, 9, len(COMMAND) - 3, len(COMMAND) - 1, len(COMMAND):
        append_to_aof(settings, COMMAND[:length] + ZEROS)
        with run_local_redis(settings) as (url, _), redis.Redis.from_url(url) as client:
            assert client.mget(VALUES) == [*VALUES.values()]
            assert client.exists("extra") == (length == len(COMMAND))
        assert "removed an incomplete write" in capfd.readouterr().err


def test_complete_command_after_corruption_is_not_discarded(settings):
    path = append_to_aof(settings, ZEROS + COMMAND)
    content = path.read_bytes()
    assert subprocess.run(build_redis_command(settings), timeout=60).returncode == 1
    assert path.read_bytes() == content
    assert "redis-check-aof" in (settings.home_directory / "redis" / "redis.log").read_text()
