"""Real processes for tests: Redis, single services, and the command line."""

import itertools
import json
import os
import random
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

import docker
import msgspec
import redis
from msgspec import structs
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from rangeline import Client
from rangeline.services.cli.launcher.local_redis import build_redis_command
from rangeline.services.cli.launcher.stack import find_unavailable_port
from rangeline.services.cli.launcher.status import is_serving
from rangeline.services.cli.main import app
from rangeline.services.runtime.parent_death import wrap_with_parent_death_signal
from rangeline.services.runtime.redis_config import get_local_password
from rangeline.services.runtime.redis_errors import REDIS_OUTAGE_ERRORS
from rangeline.shared.models import Calibration
from rangeline.shared.settings import Settings

RANGELINE = [sys.executable, "-m", "rangeline"]


def _generate_port_blocks():
    """Cycle through this pytest process's blocks of 20 ports, by default non-ephemeral ones."""
    first, last = map(int, os.environ.get("RANGELINE_TEST_PORTS", "12000-31999").split("-"))
    worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    blocks = range(first, last, 20)[
        worker_index :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    ]
    return itertools.cycle(random.SystemRandom().sample(blocks, len(blocks)))


_PORT_BLOCKS = _generate_port_blocks()


def create_settings(home, **overrides):
    """Return settings for `home` with 20 unused ports, and `overrides` applied."""
    # A niced job would starve beside the other tests.
    candidates = (Settings(home=str(home), port=port, job_niceness=0) for port in _PORT_BLOCKS)
    available = next(settings for settings in candidates if find_unavailable_port(settings) is None)
    return msgspec.structs.replace(available, **overrides)


def build_environment(settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("RANGELINE_")}
    return inherited | settings.to_environment()


def create_client(settings, **options):
    return Client(settings.host, settings.port, **{"timeout_s": 30} | options)


def wait_until(condition, timeout_s=60):
    """Poll `condition` and return its first truthy value. Fail after `timeout_s`."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"condition still false after {timeout_s} s"
        time.sleep(0.05)
    return value


@contextmanager
def run_process(command, settings, **options):
    child = subprocess.Popen(
        wrap_with_parent_death_signal(command), env=build_environment(settings), **options
    )
    with child:
        try:
            yield child
        finally:
            child.terminate()
            try:
                child.wait(40)
            finally:
                child.kill()


@contextmanager
def run_service(name, settings, **options):
    with run_process([*RANGELINE, "serve", name], settings, **options) as child:
        wait_until(lambda: child.poll() is not None or is_serving(name, settings))
        assert child.poll() is None
        yield child


def run_cli(settings, *arguments):
    command = [*RANGELINE, *map(str, arguments)]
    return subprocess.run(command, env=build_environment(settings), capture_output=True, text=True)


def run_cli_in_process(home, *arguments):
    """Run a command without a subprocess's import time. Its errors are raised, not printed."""
    runner = CliRunner(env={"RANGELINE_HOME": str(home)})
    return runner.invoke(app, [*map(str, arguments)], catch_exceptions=False)


def run_cli_json(settings, *arguments):
    completed = run_cli(settings, *arguments, "--json")
    assert completed.returncode == 0, completed.stderr
    return [json.loads(line) for line in completed.stdout.splitlines()]


def scrape_samples(settings, process):
    with urllib.request.urlopen(settings.get_metrics_url(process)) as page:
        families = text_string_to_metric_families(page.read().decode())
    return [sample for family in families for sample in family.samples]


def read_metric(settings, process, name, **labels):
    """Sum the samples of `rangeline_NAME` in `process` that have `labels`."""
    return sum(
        sample.value
        for sample in scrape_samples(settings, process)
        if sample.name == f"rangeline_{name}" and labels.items() <= sample.labels.items()
    )


def has_docker_engine():
    try:
        return docker.from_env(timeout=5).ping()
    except docker.errors.DockerException:
        return False


@contextmanager
def run_redis_server(settings):
    """Run Redis and yield its URL: in a container if Docker is available, otherwise locally."""
    if has_docker_engine():
        from testcontainers.redis import RedisContainer

        with RedisContainer("redis:8") as container:
            yield f"redis://{container.get_container_host_ip()}:{container.get_exposed_port(6379)}"
    else:
        with run_local_redis(settings) as (url, _):
            yield url


@contextmanager
def run_local_redis(settings):
    url = f"redis://:{get_local_password(settings)}@127.0.0.1:{settings.redis_port}"

    def is_responding():
        try:
            return redis.Redis.from_url(url).ping()
        except REDIS_OUTAGE_ERRORS:
            return False

    with run_process(build_redis_command(settings), settings) as child:
        wait_until(is_responding)
        yield url, child


def publish_with_preprocessor(store, name, **overrides):
    """Publish `rlat` as `name`, with preprocessor `overrides` and without its calibration."""
    model = store.open_model("rlat")
    (member,) = model.manifest.members
    preprocessor = structs.replace(member.preprocessor, **overrides)
    member = structs.replace(member, preprocessor=preprocessor, calibration=Calibration())
    contents = {file: model.read_file(file) for file in model.manifest.sha256}
    store.publish_model(name, structs.replace(model.manifest, members=(member,)), contents)
