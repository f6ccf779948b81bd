"""The default ports, in a network namespace whose outgoing connections compete for them."""

import errno
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from rangeline.services.runtime import ports
from rangeline.shared.errors import ConflictError
from rangeline.shared.settings import Settings
from support.harness import (
    RANGELINE,
    create_settings,
    run_cli,
    run_cli_json,
    run_process,
    wait_until,
)
from support.jobs import has_exited

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
PEER_ADDRESS = "127.0.0.1", 9000
EPHEMERAL_PORTS = range(50050, 50300)


@pytest.fixture
def network_namespace():
    """Move this thread, and the processes that it starts, into a new network namespace."""
    if sys.platform != "linux":
        pytest.skip("network namespaces need Linux")
    with Path("/proc/thread-self/ns/net").open() as original_namespace:
        try:
            os.unshare(os.CLONE_NEWNET)
        except PermissionError:
            pytest.skip("a network namespace needs root, or `unshare --map-root-user --net`")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            port_range = f"{EPHEMERAL_PORTS[0]} {EPHEMERAL_PORTS[-1]}"
            Path("/proc/sys/net/ipv4/ip_local_port_range").write_text(port_range)
            yield
        finally:
            os.setns(original_namespace, os.CLONE_NEWNET)


@contextmanager
def exhaust_ephemeral_ports():
    """Yield a connection for each available source port, by port. They close without TIME_WAIT."""
    with socket.create_server(PEER_ADDRESS, backlog=1024), ExitStack() as cleanup:
        connections = {}
        while True:
            connection = cleanup.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if error_number := connection.connect_ex(PEER_ADDRESS):
                assert error_number == errno.EADDRNOTAVAIL
                break
            connections[connection.getsockname()[1]] = connection
        yield connections


@pytest.mark.usefixtures("network_namespace")
def test_up_waits_for_its_ports_and_retains_them_during_a_restart(tmp_path):
    settings = Settings(home=str(tmp_path))
    product_ports = set(range(settings.port, settings.port + 20))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as cleanup:
        with exhaust_ephemeral_ports() as connections:
            assert connections.keys() >= product_ports
            for port in connections.keys() - product_ports:
                connections[port].close()
            up = cleanup.enter_context(run_process([*RANGELINE, "up"], settings, **pipes))
            assert "waiting up to" in (line := up.stderr.readline())
            assert set(json.loads(line)["ports"]) >= {50051, 50052, 50055, 50061, 50065}
        assert any("is up" in line for line in up.stdout)

        pid = json.loads((tmp_path / "pids.json").read_text())["cost"]
        up.send_signal(signal.SIGSTOP)  # delays the restart
        try:
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: has_exited(pid))
            with exhaust_ephemeral_ports() as connections:
                assert connections
                assert not connections.keys() & product_ports
        finally:
            up.send_signal(signal.SIGCONT)
        wait_until(lambda: run_cli(settings, "status", "cost").returncode == 0)
        assert run_cli_json(settings, "status", "cost")[0]["pid"] != pid


def test_port_that_a_connection_never_releases_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(ports, "RELEASE_TIMEOUT_S", 0.3)
    address = "127.0.0.1", create_settings(tmp_path).port
    with socket.create_server(("127.0.0.1", 0)) as peer, socket.socket() as connection:
        connection.bind(address)
        connection.connect(peer.getsockname())
        with pytest.raises(ConflictError, match=f"port {address[1]} .* outgoing connection"):
            ports.wait_for_ports([address])
