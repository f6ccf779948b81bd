"""What a service reports about itself: readiness reasons, and its metrics port."""

import json
import sys
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rangeline.services.runtime.server import NOT_READY_REASON_KEY
from support.harness import create_settings, run_process, wait_until

SERVER_SCRIPT = Path(__file__).with_name("readiness_server.py")


@pytest.fixture
def server(tmp_path):
    """A server that is not ready while the file `reason` has text. It logs to the file `log`."""
    settings = create_settings(tmp_path)
    (tmp_path / "reason").write_text("disk full")
    command = [sys.executable, str(SERVER_SCRIPT), str(tmp_path / "reason")]
    with (tmp_path / "log").open("w") as log, run_process(command, settings, stderr=log):
        wait_until((tmp_path / "log").read_text)
        yield settings


def test_each_change_of_reason_is_logged_and_sent_with_the_health_check(server, tmp_path):
    def get_health():
        check = health_pb2_grpc.HealthStub(channel).Check
        response, call = check.with_call(health_pb2.HealthCheckRequest(), wait_for_ready=True)
        reason = dict(call.trailing_metadata()).get(NOT_READY_REASON_KEY, b"")
        return response.status == response.SERVING, reason.decode()

    with grpc.insecure_channel(server.get_address("cost")) as channel:
        for reason in "disk full", "modèle endommagé", "":
            (tmp_path / "next").write_text(reason, "utf-8")
            (tmp_path / "next").replace(tmp_path / "reason")
            wait_until(lambda reason=reason: get_health() == (not reason, reason))
    records = map(json.loads, (tmp_path / "log").read_text("utf-8").splitlines())
    assert [(record["message"], record.get("reason")) for record in records] == [
        ("not ready", "disk full"),
        ("not ready", "modèle endommagé"),
        ("ready", None),
    ]


def test_metrics_port_serves_only_its_path(server):
    url = server.get_metrics_url("cost")
    with urllib.request.urlopen(f"{url}?name[]=rangeline_ready") as page:
        assert b"rangeline_ready" in page.read()
    for path in "/", "/anything", "/metrics/more":
        with pytest.raises(urllib.error.HTTPError, match="404") as raised:
            urllib.request.urlopen(url.removesuffix("/metrics") + path)
        raised.value.close()
