"""compose.yaml: its configuration, its services as plain processes, and its containers."""

import re
import shutil
import sys
import uuid

import grpc
import pytest
import redis
from grpc_health.v1 import health_pb2, health_pb2_grpc
from testcontainers.compose import DockerCompose

from rangeline import Client, Frame
from rangeline.deploy.secrets import create_secrets
from rangeline.services.cli.http import fetch_page
from rangeline.services.runtime.ports import has_listener
from rangeline.shared.errors import AccessError, ForbiddenError
from rangeline.shared.settings import SERVICES
from support.harness import create_settings, has_docker_engine, wait_until
from support.plain_compose import ROOT, PlainCompose, load_compose_config
from support.promql import query_by_label

REPLICAS = {"ingest": 2, "inference": 2, "jobs": 1, "cost": 1, "worker": 1}


@pytest.fixture
def chips(sim_test):
    return [example.path for example in sim_test.examples]


def test_every_container_is_pinned_checked_unprivileged_and_on_loopback():
    services = load_compose_config(COMPOSE_PROFILES="postgres")
    assert services.keys() >= {"redis", *REPLICAS, "proxy", "prometheus", "grafana", "postgres"}
    for name, service in services.items():
        assert "build" in service or re.search(r":v?\d+\.\d+", service["image"]), name
        assert service["user"] not in ("root", "0"), name
        assert "healthcheck" in service or name == "secrets", name
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ())), name
        assert name not in REPLICAS or not service.keys() & {"ports", "container_name"}, name
        for variable in service.get("environment", ()):
            assert not re.search("(TOKEN|PASSWORD)$", variable), variable
    assert {services[name]["build"]["target"] for name in SERVICES} == {"serving"}
    assert services["worker"]["environment"]["RANGELINE_STUDY_URL_FILE"]
    assert not load_compose_config()["worker"]["environment"]["RANGELINE_STUDY_URL_FILE"]


def test_secrets_are_stable_and_unique(tmp_path):
    def create_and_read_secrets(root):
        for audience in "services", "redis", "grafana", "postgres":
            (root / audience).mkdir(parents=True, exist_ok=True)
        create_secrets(root)
        return {path: path.read_text() for path in root.glob("*/*")}

    first, other = (
        create_and_read_secrets(tmp_path / "first"),
        create_and_read_secrets(tmp_path / "other"),
    )
    assert create_and_read_secrets(tmp_path / "first") == first
    assert len({*first.values(), *other.values()}) == 2 * len(first) == 16


@pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
def test_compose_services_scale_and_survive_a_replica_loss(tmp_path, sim_store, chips):
    with PlainCompose(tmp_path, DATA_FOLDER=str(tmp_path)) as compose:
        compose.run_to_completion("secrets")
        shutil.copytree(sim_store.root, compose.get_volume_path("home") / "models")
        compose.start_replica("redis")
        compose.wait_until_healthy("redis")
        first = {name: compose.start_replica(name) for name in REPLICAS}
        proxy = compose.start_replica("proxy")
        for name in *REPLICAS, "proxy":
            compose.wait_until_healthy(name)

        def connect_client(secret):
            token = (compose.get_volume_path("service-secrets") / secret).read_text().strip()
            return compose.enter_context(Client(proxy, 50051, token=token))

        operator, sender = connect_client("token"), connect_client("sender-token")
        assert sender.send(Frame(chips[0], "first", "rlat")).chips == 1
        assert operator.cost.estimate("rlat").macs > 0
        with pytest.raises(ForbiddenError):
            sender.jobs.show("any")
        with Client(proxy, 50051, token="x" * 20) as unauthorized, pytest.raises(AccessError):
            unauthorized.models.list()

        frames = (Frame(chip, "long", "rlat") for chip in chips[:24])
        results = sender.stream(frames, in_flight=4)
        assert next(results).chips == 1  # so its streams are on the first replicas
        second = {name: compose.start_replica(name) for name in ("ingest", "inference")}
        prometheus = f"http://{compose.start_replica('prometheus')}:9090"
        compose.wait_until_healthy("prometheus")
        replica_query = 'sum by (service) (up{job="rangeline"})'
        wait_until(lambda: query_by_label(prometheus, "service", replica_query) == REPLICAS)

        def has_second_ingest_accepted_frames():
            sender.submit(Frame(chips[0], "spread", "rlat"))
            page = fetch_page(f"http://{second['ingest']}:50061/metrics")
            return 'rangeline_frames_total{outcome="accepted"} 0.0' not in page

        wait_until(has_second_ingest_accepted_frames)
        assert not "".join(compose.read_log(name) for name in REPLICAS)
        for name in second:
            compose.kill_replica(name, first[name])
        assert [result.chips for result in results] == list(range(2, 25))
        assert not compose.is_healthy("ingest", first["ingest"])


@pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
def test_rolling_restart_behind_the_proxy_fails_no_call(tmp_path):
    with PlainCompose(tmp_path) as compose:
        compose.run_to_completion("secrets")
        replicas = [compose.start_replica("cost"), compose.start_replica("cost")]

        def wait_for_replicas():
            wait_until(lambda: all(has_listener((replica, 50054)) for replica in replicas))

        wait_for_replicas()
        proxy = compose.start_replica("proxy")
        compose.wait_until_healthy("proxy")
        channel = compose.enter_context(grpc.insecure_channel(f"{proxy}:50054"))
        check_health = health_pb2_grpc.HealthStub(channel).Check  # a plain stub does not retry

        def call_repeatedly():
            for _ in range(10):
                check_health(health_pb2.HealthCheckRequest(), timeout=30)

        call_repeatedly()
        for replica in replicas:
            with compose.restart_replica("cost", replica):
                call_repeatedly()
            wait_for_replicas()
        call_repeatedly()


@pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
def test_redis_restarts_on_a_zero_filled_append_only_file(tmp_path):
    with PlainCompose(tmp_path) as compose:
        compose.run_to_completion("secrets")
        address = compose.start_replica("redis")
        compose.wait_until_healthy("redis")
        password = (compose.get_volume_path("redis-secrets") / "password").read_text().strip()
        client = compose.enter_context(redis.Redis(address, password=password))
        client.set("key", "value")
        with compose.restart_replica("redis", address):
            [path] = compose.get_volume_path("redis").glob("appendonlydir/*.incr.aof")
            path.write_bytes(path.read_bytes() + bytes(4096))
        compose.wait_until_healthy("redis")
        assert client.get("key") == b"value"


@pytest.mark.timeout(3600)  # the worker's image holds torch
def test_containers_train_serve_and_export_metrics(tmp_path, sim_directory, chips, monkeypatch):
    if not has_docker_engine():
        pytest.skip("no Docker engine answers")
    port = create_settings(tmp_path).port
    shutil.copytree(sim_directory / "few", tmp_path / "data" / "few")
    (tmp_path / "data").chmod(0o755)
    for variable, value in {
        "COMPOSE_PROJECT_NAME": f"rangeline-test-{uuid.uuid4().hex[:8]}",  # its volumes are deleted
        "COMPOSE_PROFILES": "postgres",
        "DATA_FOLDER": tmp_path / "data",
        "GRPC_PORTS": f"{port}-{port + 3}",
        "PROMETHEUS_PORT": port + 4,
        "GRAFANA_PORT": port + 5,
    }.items():
        monkeypatch.setenv(variable, str(value))
    with DockerCompose(ROOT, build=True) as compose:
        token, _, _ = compose.exec_in_container(["cat", "/secrets/services/token"], "jobs")
        with Client("127.0.0.1", port, token=token.strip()) as client:
            job = client.jobs.train("rlat", data="/data/few", name="few", recipe={"epochs": 1})
            assert client.jobs.wait(job.id).model == "few@1"
            assert client.send(Frame(chips[0], "first", "few")).chips == 1
        prometheus = f"http://127.0.0.1:{port + 4}"
        wait_until(
            lambda: query_by_label(prometheus, "service", "up == 1").keys() == REPLICAS.keys()
        )

        torch = "import importlib.util as u; print(u.find_spec('torch'))"
        assert compose.exec_in_container(["python", "-c", torch], "inference")[0].strip() == "None"
        search = "http://admin:$(cat /secrets/grafana/password)@127.0.0.1:3000/api/search"
        listed, _, _ = compose.exec_in_container(["sh", "-c", f"curl -fs {search}"], "grafana")
        assert all(
            f"rangeline-{name}" in listed for name in ("pipeline", "recognition", "training")
        )
