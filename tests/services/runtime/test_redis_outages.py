"""The services while Redis rejects writes, is at its memory limit, or fails over."""

import json
import shutil
import signal
import socket
from contextlib import ExitStack, contextmanager

import msgspec
import pytest

from rangeline import Frame
from rangeline.services.cli.launcher.status import is_serving
from rangeline.services.inference.stream_processor import MAX_DELIVERIES
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.services.runtime.redis_config import get_local_password, get_local_redis_directory
from rangeline.services.runtime.redis_probe import ACL_RULE
from rangeline.services.streams.keys import GROUP, QUEUE, RESULTS
from rangeline.shared.errors import OverloadedError, UnavailableError
from support.harness import (
    create_client,
    create_settings,
    run_cli,
    run_local_redis,
    run_service,
    wait_until,
)
from support.jobs import run_job_worker
from support.redis_faults import (
    Proxy,
    fail_over,
    hold_at_memory_limit,
    make_standby_settings,
    override_config,
)

SERVICES = "ingest", "inference", "jobs"


def create_user(admin, name, rule):
    admin.execute_command(f"ACL SETUSER {name} reset on >secret {rule}")


class System(ExitStack):
    """Three services that reach Redis through a proxy, as a user with only `ACL_RULE`."""

    def start_services(self, home):
        self.home, self.redis_settings = home, create_settings(home, redis_fsync="no")
        self.enter_context(run_local_redis(self.redis_settings))
        self.admin = self.enter_context(connect_redis(self.redis_settings))
        create_user(self.admin, "rangeline", ACL_RULE)
        self.proxy = self.enter_context(Proxy([self.redis_settings.redis_port]))
        url = f"redis://rangeline:secret@{self.proxy.address}"
        self.settings = create_settings(home, redis_url=url)
        self.processes = {}
        for name in SERVICES:
            log = self.enter_context((home / f"{name}.log").open("w"))
            self.processes[name] = self.enter_context(run_service(name, self.settings, stderr=log))
        self.client = self.enter_context(create_client(self.settings))

    def get_ready_services(self):
        return {name for name in SERVICES if is_serving(name, self.settings)}

    def wait_until_ready(self):
        wait_until(lambda: self.get_ready_services() == set(SERVICES))

    def has_logged_reason(self, name, reason):
        lines = (self.home / f"{name}.log").read_text().split("\n")[:-1]
        records = [json.loads(line) for line in lines if "not ready" in line]
        return any(reason in record["reason"] for record in records)

    @contextmanager
    def pause_inference(self):
        self.processes["inference"].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.processes["inference"].send_signal(signal.SIGCONT)


@pytest.fixture(scope="module")
def system(tmp_path_factory, sim_store):
    home = tmp_path_factory.mktemp("outages")
    shutil.copytree(sim_store.root, home / "models")
    with System() as system:
        system.start_services(home)
        yield system


def require_replica(system):
    return override_config(system.admin, "min-replicas-to-write", 1)


def lower_memory_limit(system):
    return hold_at_memory_limit(system.admin)


@contextmanager
def demote_to_replica(system):
    system.admin.replicaof("127.0.0.1", system.redis_settings.redis_port + 1)  # not a Redis
    try:
        yield
    finally:
        system.admin.replicaof("NO", "ONE")


@contextmanager
def fail_snapshot(system):
    (get_local_redis_directory(system.redis_settings) / "dump.rdb").mkdir()
    with override_config(system.admin, "save", "3600 1000000"):
        system.admin.bgsave()
        yield
    (get_local_redis_directory(system.redis_settings) / "dump.rdb").rmdir()


@contextmanager
def revoke_permission(system):
    system.admin.execute_command("ACL SETUSER rangeline -xadd")
    try:
        yield
    finally:
        create_user(system.admin, "rangeline", ACL_RULE)


@contextmanager
def run_endless_script(system):
    with (
        override_config(system.admin, "busy-reply-threshold", 50),
        socket.create_connection(("127.0.0.1", system.redis_settings.redis_port)) as connection,
        connection.makefile() as replies,
    ):
        password = get_local_password(system.redis_settings)
        connection.sendall(f"AUTH {password}\r\n".encode())
        assert replies.readline() == "+OK\n"
        connection.sendall(b"EVAL 'while true do end' 0\r\n")
        try:
            yield
        finally:
            system.admin.script_kill()
            replies.readline()


@pytest.mark.parametrize(
    ("enter_state", "reason"),
    [
        (require_replica, "NOREPLICAS"),
        (demote_to_replica, "READONLY"),
        (fail_snapshot, "MISCONF"),
        (revoke_permission, "NOPERM"),
        (run_endless_script, "BUSY"),
        (lower_memory_limit, "out of memory"),
    ],
)
def test_rejected_writes_clear_readiness_and_report_the_reason(
    system, pixels, track, sim_directory, enter_state, reason
):
    system.wait_until_ready()
    with enter_state(system), create_client(system.settings, timeout_s=2) as client:
        wait_until(lambda: not system.get_ready_services(), timeout_s=20)
        wait_until(lambda: all(system.has_logged_reason(name, reason) for name in SERVICES), 20)
        with pytest.raises((UnavailableError, OverloadedError), match=reason):
            client.submit(Frame(pixels[0], track, "rlat"))
        with pytest.raises((UnavailableError, OverloadedError), match=reason):
            client.jobs.evaluate("rlat", data=sim_directory / "few")
    system.wait_until_ready()
    assert system.client.send(Frame(pixels[0], track, "rlat")).chips == 1


def test_ingest_is_not_ready_within_its_memory_reserve(system, pixels):
    system.admin.setrange("filler", 40 << 20, "0")
    limit_bytes = int(system.admin.info("memory")["used_memory"] / 0.9)
    with override_config(system.admin, "maxmemory", limit_bytes):
        wait_until(lambda: system.get_ready_services() == {"inference", "jobs"}, timeout_s=20)
        wait_until(lambda: system.has_logged_reason("ingest", "nearly out of memory"), 20)
        system.admin.delete("filler")
        system.wait_until_ready()


def test_queued_frames_are_answered_and_expire_at_the_memory_limit(settings, pixels):
    redis_settings = create_settings(settings.home, redis_fsync="no")
    with ExitStack() as stack:
        url, _ = stack.enter_context(run_local_redis(redis_settings))
        settings = msgspec.structs.replace(settings, redis_url=url, result_ttl_s=3, track_ttl_s=3)
        admin, client = connect_redis(settings), stack.enter_context(create_client(settings))
        stack.enter_context(run_service("ingest", settings))
        inference = stack.enter_context(run_service("inference", settings))
        watch = stack.enter_context(client.watch())
        inference.send_signal(signal.SIGSTOP)
        stack.callback(inference.send_signal, signal.SIGCONT)
        for index in range(12):  # "both" records each outcome before it publishes the result
            client.submit(Frame(pixels[index], *[("a", "rlat"), ("b", "both")][index % 2]))
        stack.enter_context(hold_at_memory_limit(admin))
        assert client.end_track("a") == 6
        inference.send_signal(signal.SIGCONT)
        wait_until(lambda: admin.exists(RESULTS), timeout_s=20)
        results = [next(watch) for _ in range(12)]
        for track in "ab":
            assert [r.chips for r in results if r.track == track] == [1, 2, 3, 4, 5, 6]
        assert not list(client.dead_letters())
        wait_until(lambda: admin.xlen(RESULTS) == 0 and not admin.keys("*:track:*"))


def test_lost_replies_do_not_count_as_deliveries(system, pixels, track):
    queue, dropped_requests = QUEUE + "sarnet@1", []

    def should_drop_reply(request):
        if b"XCLAIM" in request and len(dropped_requests) <= MAX_DELIVERIES:
            dropped_requests.append(request)
            return True
        return False

    system.wait_until_ready()
    with system.pause_inference():  # it has no consumer for this model yet
        system.client.submit(Frame(pixels[0], track, "sarnet", "0"))
        [(_, [(entry_id, _)])] = system.admin.xreadgroup(GROUP, "dead", {queue: ">"})
        system.admin.xclaim(queue, GROUP, "dead", 0, [entry_id], idle=60_000, justid=True)
        system.proxy.should_drop_reply = should_drop_reply
    assert system.client.result(track, "0").error is None
    assert len(dropped_requests) > MAX_DELIVERIES


@pytest.mark.parametrize("name", SERVICES)
def test_a_service_does_not_start_without_its_permissions(system, name):
    create_user(system.admin, "restricted", f"{ACL_RULE} -xadd")
    url = f"redis://restricted:secret@{system.proxy.address}"
    completed = run_cli(create_settings(system.home, redis_url=url), "serve", name)
    assert completed.returncode == 1
    assert "NOPERM for XADD" in completed.stderr
    assert "+@write" in completed.stderr


def test_every_service_follows_a_failover(system, pixels, track, sim_directory, tmp_path):
    standby_settings = make_standby_settings(system.redis_settings, tmp_path)
    with (
        run_local_redis(standby_settings),
        connect_redis(standby_settings) as standby,
        run_job_worker(system.settings),
        system.client.watch(track) as watch,
    ):
        create_user(standby, "rangeline", ACL_RULE)
        first = system.client.send(Frame(pixels[0], track, "rlat"))
        fail_over(system.admin, standby)
        system.proxy.ports = [standby_settings.redis_port]
        try:
            with override_config(system.admin, "masterauth", "wrong"):  # its data goes stale
                standby.client_kill_filter(_type="replica")
                second = system.client.send(Frame(pixels[1], track, "rlat"))
                assert second.chips == 2
                assert [next(watch), next(watch)] == [first, second]
                system.wait_until_ready()
                job = system.client.jobs.evaluate("rlat", data=sim_directory / "few")
                wait_until(lambda: system.client.jobs.show(job.id).has_ended, timeout_s=120)
                assert system.client.jobs.show(job.id).state == "succeeded"
                assert [entry for entry in standby.acl_log() if entry["reason"] != "auth"] == []
        finally:
            system.admin.replicaof("NO", "ONE")
            system.proxy.ports = [system.redis_settings.redis_port]
