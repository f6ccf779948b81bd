"""`rangeline up`, its processes, and the commands that inspect them."""

import os
import shutil
import signal
import socket
import stat
import subprocess
import urllib.request
from contextlib import ExitStack
from itertools import takewhile

import grpc
import psutil
import pytest
import redis
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from rangeline import Frame
from rangeline.services.cli.launcher.status import check_processes
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.shared.errors import NotFoundError
from rangeline.shared.settings import SERVICES
from support.harness import (
    RANGELINE,
    create_client,
    create_settings,
    run_cli,
    run_cli_json,
    run_process,
    run_service,
    wait_until,
)
from support.jobs import has_exited


def get_pids_if_ready(settings):
    statuses = check_processes(settings)
    return all(status.ready for status in statuses) and {
        status.service: status.pid for status in statuses
    }


def test_status_names_every_process_and_its_metrics(stack):
    lines = run_cli_json(stack, "status")
    assert [line["service"] for line in lines] == ["redis", *SERVICES, "worker"]
    for line in lines[1:]:
        assert line["ready"]
        assert psutil.pid_exists(line["pid"])
        assert b"# TYPE" in urllib.request.urlopen(line["metrics_url"]).read()


def test_reflection_lists_the_services(stack):
    with grpc.insecure_channel(stack.get_address("inference")) as channel:
        services = set(ProtoReflectionDescriptorDatabase(channel).get_services())
    assert {"rangeline.v1.Inference", "rangeline.v1.Models", "grpc.health.v1.Health"} <= services


def test_serving_needs_no_torch_and_little_memory(settings, files, track):
    with ExitStack() as cleanup:
        servers = [cleanup.enter_context(run_service(name, settings)) for name in SERVICES]
        client = cleanup.enter_context(create_client(settings))
        frames = (Frame(file, track, "rlat") for file in files * 10)
        assert all(result.chips for result in client.stream(frames))
        assert all(answer.chips for answer in client.recognize_many(files * 10, model="rlat"))
        for server in map(psutil.Process, (server.pid for server in servers)):
            assert not [region for region in server.memory_maps() if "libtorch" in region.path]
            assert server.memory_info().rss < 150 << 20, server.cmdline()


def test_queued_training_produces_a_served_model(stack, client, sim_directory, files):
    arguments = "train", "rlat", "--data", sim_directory / "few", "--name", "queued", "--epochs", 1
    queued, ended = run_cli_json(stack, *arguments, "--queue", "--follow")
    assert (ended["job"], ended["model"]) == (queued["job"], "queued@1")
    assert client.recognize(files[0], model="queued").version == 1


def test_status_distinguishes_timeouts_from_unreachable_processes(tmp_path):
    settings = create_settings(tmp_path)
    with (
        socket.create_server((settings.host, settings.redis_port)),
        socket.create_server((settings.host, settings.port)),
    ):
        problems = [status.problem.split()[0] for status in check_processes(settings)]
    assert problems == ["timed", "timed", *["unreachable."] * 3, "unknown"]


def test_invalid_request_is_not_queued(client, sim_directory):
    with pytest.raises(NotFoundError, match="Did you mean 'rlat'"):
        client.jobs.train("rlta", data=sim_directory / "few", name="never")


def test_commands_report_that_the_stack_is_down(tmp_path, files):
    settings = create_settings(tmp_path)
    process = run_cli(settings, "status")
    assert process.returncode == 1
    assert "redis, ingest, inference, jobs, cost: unreachable" in process.stdout
    process = run_cli(settings, "send", files[0], "--track", "t", "--model", "rlat")
    assert process.returncode == 1
    assert "rangeline up" in process.stderr


@pytest.mark.parametrize("command", [["up"], ["serve", "ingest"]])
def test_port_conflict_error_names_the_port(stack, tmp_path, command):
    process = run_cli(create_settings(tmp_path, port=stack.port), *command)
    assert process.returncode == 1
    assert str(stack.port) in process.stderr.splitlines()[-1]


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_up_restarts_killed_processes_and_leaves_no_orphans(settings, files, track, stop_signal):
    settings = create_settings(settings.home)  # without `redis_url`, so `up` starts Redis
    with (
        run_process([*RANGELINE, "up"], settings, stdout=subprocess.PIPE, text=True) as up,
        create_client(settings) as client,
    ):
        assert any("is up" in line for line in up.stdout)
        old_pids = wait_until(lambda: get_pids_if_ready(settings))
        assert connect_redis(settings).config_get("appendonly") == {"appendonly": "yes"}
        assert stat.S_IMODE((settings.home_directory / "redis").stat().st_mode) == 0o700
        with pytest.raises(redis.AuthenticationError):
            redis.Redis(port=settings.redis_port, retry=None).ping()

        assert client.send(Frame(files[0], track, "rlat")).chips == 1
        for pid in old_pids.values():
            os.kill(pid, signal.SIGKILL)
        assert client.send(Frame(files[1], track)).chips == 2
        new_pids = wait_until(lambda: get_pids_if_ready(settings))
        assert not set(old_pids.values()) & set(new_pids.values())

        up.send_signal(stop_signal)
        assert up.wait(40) == (0 if stop_signal is signal.SIGINT else -stop_signal)
        wait_until(
            lambda: all(map(has_exited, new_pids.values())),
            0 if stop_signal is signal.SIGINT else 30,
        )


def test_up_keeps_running_and_reports_why_no_model_loads(tmp_path, sim_store):
    settings = create_settings(tmp_path)
    shutil.copytree(sim_store.root / "rlat", settings.models_directory / "damaged")
    for path in settings.models_directory.glob("damaged/*/*.onnx"):
        path.write_bytes(path.read_bytes()[:100])
    with run_process([*RANGELINE, "up"], settings, stdout=subprocess.PIPE, text=True) as up:
        output = "".join(takewhile(lambda line: "is up" not in line, up.stdout))
        assert up.poll() is None
        assert "damaged@1" in output
        [status] = [status for status in check_processes(settings) if not status.ready]
        assert (status.service, status.running) == ("inference", True)
        assert "damaged@1" in status.problem

        shutil.copytree(sim_store.root / "rlat", settings.models_directory / "intact")
        wait_until(lambda: get_pids_if_ready(settings))

        with connect_redis(settings) as client:
            client.config_set("min-replicas-to-write", 1)
        for name in "redis", "jobs":
            wait_until(
                lambda name=name: "NOREPLICAS" in str(check_processes(settings, [name])[0].problem)
            )


def test_demo_trains_streams_and_stops(tmp_path):
    settings = create_settings(tmp_path)
    process = run_cli(settings, "demo", "--epochs", 2)
    assert process.returncode == 0, process.stderr
    assert "SIMULATED" in process.stdout
    assert len([line for line in process.stdout.splitlines() if line.count("%") == 5]) == 12
    assert not any(status.ready for status in check_processes(settings))
