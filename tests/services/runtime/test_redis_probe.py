"""The readiness probe and the error translation, with a separate Redis for each test."""

import asyncio

import msgspec
import pytest
import redis

from rangeline.services.cli.launcher.local_redis import build_redis_command
from rangeline.services.runtime import redis_probe
from rangeline.services.runtime.redis_client import connect_async_redis, connect_redis
from rangeline.services.runtime.redis_errors import translate_redis_error
from rangeline.services.runtime.redis_probe import RedisProbe, probe_redis
from rangeline.shared.errors import ConflictError, RangelineError, UnavailableError
from support.harness import create_settings, run_local_redis, run_process, wait_until
from support.redis_faults import Proxy, fail_over, make_standby_settings, override_config
from support.small_disk import mount_small_disk


def probe_sync(settings):
    with connect_redis(settings) as client:
        probe_redis(client, settings)


def probe_async(settings):
    async def run_probe():
        client = connect_async_redis(settings)
        try:
            await RedisProbe(client).check_readiness()
        finally:
            await client.close()

    asyncio.run(run_probe())


def get_errors(settings):
    """Return the error of each probe, leaving out a probe that passes."""
    errors = []
    for probe in probe_sync, probe_async:
        try:
            probe(settings)
        except RangelineError as error:
            errors.append(error)
    return errors


def are_probes_failing(settings, error_type, reason):
    errors = get_errors(settings)
    return len(errors) == 2 and all(type(e) is error_type and reason in str(e) for e in errors)


@pytest.fixture
def settings(tmp_path):
    return create_settings(tmp_path)


@pytest.fixture
def admin(settings):
    with run_local_redis(settings), connect_redis(settings) as client:
        yield client


def test_the_probe_appends_nothing_to_the_aof(settings, admin):
    size_bytes = admin.info("persistence")["aof_current_size"]
    assert get_errors(settings) == []
    assert admin.info("persistence")["aof_current_size"] == size_bytes


def test_a_version_below_the_minimum_is_a_configuration_error(settings, admin, monkeypatch):
    monkeypatch.setattr(redis_probe, "_MIN_MAJOR_VERSION", 99)
    assert are_probes_failing(settings, ConflictError, "99.0 or later is required")


@pytest.mark.parametrize("rule", ["-eval", "-info", "-zadd", "resetkeys ~other:*"])
def test_a_missing_permission_is_a_configuration_error(settings, admin, rule):
    admin.execute_command(f"ACL SETUSER default {rule}")
    assert are_probes_failing(settings, ConflictError, redis_probe.ACL_RULE)


def test_cluster_mode_is_a_configuration_error(settings):
    options = ["--cluster-enabled", "yes", "--cluster-port", str(settings.redis_port + 1)]
    with run_process([*build_redis_command(settings), *options], settings):
        assert wait_until(lambda: are_probes_failing(settings, ConflictError, "cluster mode"))


def test_the_probe_fails_while_redis_loads_its_aof(settings):
    with (
        run_local_redis(settings),
        connect_redis(settings) as client,
        client.pipeline() as pipeline,
    ):
        for index in range(50_000):
            pipeline.set(index, 0)
        pipeline.transaction = False
        pipeline.execute()
    with run_process(
        [*build_redis_command(settings), "--key-load-delay", "100"], settings
    ) as server:
        assert wait_until(lambda: are_probes_failing(settings, UnavailableError, "LOADING"))
        server.kill()


def test_a_full_disk_is_named_before_and_after_redis_exits(tmp_path):
    settings = create_settings(tmp_path, redis_fsync="always")
    with mount_small_disk(tmp_path, 8) as disk, run_local_redis(settings) as (_, server):
        disk.fill()
        assert are_probes_failing(settings, UnavailableError, "is full")
        with pytest.raises(redis.ConnectionError):
            connect_redis(settings).set("key", bytes(1 << 16))
        server.wait(30)
        assert are_probes_failing(settings, UnavailableError, "is full")


def test_a_rejected_transaction_is_reported_without_its_arguments(admin):
    with (
        override_config(admin, "min-replicas-to-write", 1),
        pytest.raises(redis.RedisError) as raised,
    ):
        admin.pipeline().set("key", "confidential").execute()
    error = translate_redis_error(raised.value)
    assert type(error) is UnavailableError
    assert str(error) == "Redis rejects commands: NOREPLICAS Not enough good replicas to write."


def test_one_rejected_write_replaces_every_connection(settings, admin, tmp_path):
    standby_settings = make_standby_settings(settings, tmp_path / "standby")
    password = admin.connection_pool.connection_kwargs["password"]
    with (
        run_local_redis(standby_settings),
        connect_redis(standby_settings) as standby,
        Proxy([settings.redis_port]) as proxy,
        asyncio.Runner() as runner,
    ):
        proxied = msgspec.structs.replace(
            settings, redis_url=f"redis://:{password}@{proxy.address}"
        )
        sync_client, async_client = connect_redis(proxied), connect_async_redis(proxied)

        async def get_roles():
            """Return the role of the server behind each of four connections of each client."""
            replies = await asyncio.gather(*(async_client.call("ROLE") for _ in range(4)))
            pool = sync_client.connection_pool
            for connection in [pool.get_connection() for _ in range(4)]:
                connection.send_command("ROLE")
                replies.append(connection.read_response())
                pool.release(connection)
            return {reply[0] for reply in replies}

        assert runner.run(get_roles()) == {b"master"}
        fail_over(admin, standby)
        proxy.ports = [standby_settings.redis_port]
        assert runner.run(get_roles()) == {b"slave"}
        with pytest.raises(redis.ReadOnlyError):
            sync_client.pipeline().set("key", 1).set("key", 2).execute()
        with pytest.raises(UnavailableError, match="READONLY"):
            runner.run(async_client.call("SET", "key", 1))
        assert runner.run(get_roles()) == {b"master"}
        runner.run(async_client.close())
