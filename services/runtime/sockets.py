"""Reads the kernel's byte counters of the TCP connections that gRPC's core has accepted."""

import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Final
from urllib.parse import unquote

type _Address = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]

_TCP_INFO: Final = struct.Struct("128xQ")
"""Linux's `struct tcp_info`, up to and including `tcpi_bytes_received`."""


def find_descriptors(peers: Collection[str]) -> dict[str, int]:
    """Return the file descriptor of each connected gRPC peer. Finds none except on Linux."""
    if sys.platform != "linux" or not peers:
        return {}
    peers_by_address = {}
    for peer in peers:
        host, _, port = unquote(peer).partition(":")[2].rpartition(":")
        with suppress(ValueError):  # a disconnected call's peer is "unknown"
            peers_by_address[_normalize_address(host.strip("[]"), int(port))] = peer
    ports = {port for _, port in peers_by_address}
    descriptors = {}
    with suppress(OSError):  # the process has no free descriptor to list the directory with
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            with suppress(OSError), _wrap_descriptor(descriptor) as connection:
                match connection.getpeername():
                    case (host, port, *_) if port in ports:
                        if matching_peer := peers_by_address.get(_normalize_address(host, port)):
                            descriptors[matching_peer] = descriptor
    return descriptors


def get_received_bytes(descriptor: int) -> int | None:
    """Return the bytes received since the connection opened, or None if it is closed."""
    with suppress(OSError), _wrap_descriptor(descriptor) as connection:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        return int(_TCP_INFO.unpack(info)[0])
    return None


@contextmanager
def _wrap_descriptor(descriptor: int) -> Iterator[socket.socket]:
    """Yield a socket object for `descriptor`, and leave the descriptor open afterwards."""
    connection = socket.socket(fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()


def _normalize_address(host: str, port: int) -> _Address:
    """Return a comparable address, without an IPv6 zone or an IPv4-mapped prefix."""
    address = ipaddress.ip_address(host.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address, port
