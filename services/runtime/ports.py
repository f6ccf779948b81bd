"""Protects the listening ports from outgoing connections.

The default ports are in the kernel's ephemeral range, so any outgoing connection can be given one
as its source port. No server can then bind it until 60 s after that connection closes (TIME_WAIT).
"""

import errno
import logging
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Final

from rangeline.shared.errors import ConflictError
from rangeline.shared.settings import PORT_COUNT, Settings

type Address = tuple[str, int]

RELEASE_TIMEOUT_S: Final = 75.0
"""Longer than TIME_WAIT plus the slack of its kernel timer."""

_RESERVATION_HOST: Final = "127.255.255.254"
_CONNECT_TIMEOUT_S: Final = 1.0
_POLL_INTERVAL_S: Final = 0.2
_CHANGE_PORT_HINT: Final = f"set RANGELINE_PORT to the first of {PORT_COUNT} free ports."

_log = logging.getLogger(__name__)


@contextmanager
def reserve_ports(settings: Settings) -> Iterator[None]:
    """Prevent Linux from giving the ports of `settings` to new outgoing connections.

    Linux skips a port that is explicitly bound on any address. Binding an unused loopback
    address works even while a connection holds the port. The sockets never listen and set
    SO_REUSEADDR, so they block neither a server nor another reservation.
    """
    with ExitStack() as reservations:
        if sys.platform == "linux":
            for port in range(settings.port, settings.port + PORT_COUNT):
                reservation = reservations.enter_context(socket.socket())
                reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                with suppress(OSError):  # a listener on all addresses already reserves the port
                    reservation.bind((_RESERVATION_HOST, port))
        yield


def get_bind_error(address: Address) -> OSError | None:
    """Return the error that a server would get when it binds `address`, if any."""
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    try:
        socket.create_server(address, family=family).close()
    except OSError as error:
        return error
    return None


def has_listener(address: Address) -> bool:
    """Return whether a server accepts connections at `address`."""
    with suppress(OSError), socket.create_connection(address, _CONNECT_TIMEOUT_S):
        return True
    return False


def wait_for_ports(addresses: Sequence[Address]) -> None:
    """Block until every address can be bound. Call this under `reserve_ports`.

    Raises `ConflictError` at once if a server listens on an address or its host is not local,
    and after `RELEASE_TIMEOUT_S` if a connection still holds its port.
    """
    deadline_s = time.monotonic() + RELEASE_TIMEOUT_S
    if not (blocked := _find_blocked_addresses(addresses)):
        return
    _log.warning(
        f"waiting up to {RELEASE_TIMEOUT_S:g} s for outgoing connections to release ports",
        extra={"ports": [port for _, port in blocked]},
    )
    while blocked := _find_blocked_addresses(blocked):
        if time.monotonic() > deadline_s:
            host, port = blocked[0]
            raise ConflictError(
                f"port {port} on {host} has no listener, but is still held after "
                f"{RELEASE_TIMEOUT_S:g} s, usually by an outgoing connection. Close it "
                f"(`ss -tanp 'sport = {port}'` shows its process), or {_CHANGE_PORT_HINT}"
            )
        time.sleep(_POLL_INTERVAL_S)


def _find_blocked_addresses(addresses: Sequence[Address]) -> list[Address]:
    """Return the addresses whose port is held by a socket that does not listen."""
    blocked = []
    for host, port in addresses:
        if (error := get_bind_error((host, port))) is None:
            continue
        if error.errno != errno.EADDRINUSE:
            raise ConflictError(
                f"cannot listen on port {port} of {host}: {error.strerror}. "
                "Check RANGELINE_HOST and RANGELINE_PORT."
            )
        if has_listener((host, port)):
            raise ConflictError(
                f"port {port} on {host} is taken. Stop what is using it, or {_CHANGE_PORT_HINT}"
            )
        blocked.append((host, port))
    return blocked
