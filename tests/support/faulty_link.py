"""A loopback TCP proxy that acts as a slow or unreliable network link to one service."""

import queue
import socket
import threading
import time
from contextlib import contextmanager, suppress

from support.harness import create_client

_CHUNK_BYTES = 4096


class FaultyLink:
    """Requests pass at `bits_per_s`, shared by all connections. Responses are not throttled."""

    def __init__(self, address, bits_per_s=float("inf")):
        host, port = address.split(":")
        self._service_address, self._bits_per_s = (host, int(port)), bits_per_s
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.connection_count = 0
        self._connections = []
        self._muted_sockets = set()
        self._link_lock = threading.Lock()
        self._link_free_s = 0.0
        _start_thread(self._accept_connections)

    def drop_responses(self):
        """Discard responses on the open connections, so the service appears hung to the client."""
        self._muted_sockets.update(service for _, service in self._connections)

    def drop_requests(self):
        self._muted_sockets.update(client for client, _ in self._connections)

    def disconnect_all(self):
        connections, self._connections = self._connections, []
        for connection in connections:
            _close_sockets(*connection)

    def close(self):
        _close_sockets(self._listener)
        self.disconnect_all()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                service = socket.create_connection(self._service_address)
                self._connections.append((client, service))
                self.connection_count += 1
                for source, destination in (client, service), (service, client):
                    destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    chunks = queue.SimpleQueue()  # unbounded, like a modem's large buffer
                    _start_thread(self._receive_chunks, source, chunks)
                    _start_thread(self._send_chunks, chunks, source, destination, source is client)

    def _receive_chunks(self, source, chunks):
        with suppress(OSError):
            while chunk := source.recv(_CHUNK_BYTES):
                if source not in self._muted_sockets:
                    chunks.put(chunk)
        chunks.put(None)

    def _send_chunks(self, chunks, source, destination, is_throttled):
        with suppress(OSError):
            for chunk in iter(chunks.get, None):
                if is_throttled:
                    self._wait_for_transmission(len(chunk))
                destination.sendall(chunk)
        _close_sockets(source, destination)

    def _wait_for_transmission(self, byte_count):
        with self._link_lock:
            start_s = max(self._link_free_s, time.monotonic() - 0.05)  # absorbs late wake-ups
            self._link_free_s = end_s = start_s + 8 * byte_count / self._bits_per_s
        time.sleep(max(end_s - time.monotonic(), 0))


@contextmanager
def connect_through_link(settings, service, bits_per_s=float("inf"), **options):
    """Yield a client that reaches `service` through a `FaultyLink`, and the link."""
    link = FaultyLink(settings.get_address(service), bits_per_s)
    try:
        with create_client(settings, addresses={service: link.address}, **options) as client:
            yield client, link
    finally:
        link.close()


def _start_thread(target, *arguments):
    threading.Thread(target=target, args=arguments, daemon=True).start()


def _close_sockets(*sockets):
    for open_socket in sockets:
        with open_socket, suppress(OSError):
            open_socket.shutdown(socket.SHUT_RDWR)
