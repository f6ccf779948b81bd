"""Real Redis servers in the states that stop writes, and a TCP proxy whose target can move."""

import asyncio
import contextlib
import random
import socket
import threading

import redis

from rangeline.services.runtime.redis_config import get_local_password, get_local_redis_directory
from support.harness import create_settings, wait_until


class Proxy(contextlib.AbstractContextManager):
    """Forwards each new connection to one of `ports`. Open connections keep their target."""

    def __init__(self, ports):
        self.ports = ports
        self.should_drop_reply = lambda request: False
        self._writers = set()
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, args=[listener], daemon=True)
        self._thread.start()

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def abort_connections(self):
        """Abort every open connection."""
        self._loop.call_soon_threadsafe(lambda: [w.transport.abort() for w in [*self._writers]])

    def _run_loop(self, listener):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            server = runner.run(asyncio.start_server(self._forward_connection, sock=listener))
            runner.run(self._stopping.wait())
            server.close()

    async def _forward_connection(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            upstream = await asyncio.open_connection("127.0.0.1", random.choice(self.ports))
            await asyncio.gather(
                self._copy_stream(reader, upstream[1], client=writer),
                self._copy_stream(upstream[0], writer),
            )

    async def _copy_stream(self, reader, writer, client=None):
        self._writers.add(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                if client and self.should_drop_reply(data):
                    client.transport.abort()
                writer.write(data)
                await writer.drain()
        self._writers.discard(writer)


def make_standby_settings(primary_settings, home):
    """Return settings for a second local Redis that has the primary's password."""
    settings = create_settings(home, redis_fsync=primary_settings.redis_fsync)
    (get_local_redis_directory(settings) / "password").write_text(
        get_local_password(primary_settings)
    )
    return settings


def get_port(client):
    return client.connection_pool.connection_kwargs["port"]


def fail_over(primary, replica):
    """Synchronise `replica`, promote it with FAILOVER, and leave `primary` as its replica."""
    for server in primary, replica:
        password = server.connection_pool.connection_kwargs["password"]
        server.config_set("masterauth", password, "repl-diskless-sync-delay", 0)
    replica.replicaof("127.0.0.1", get_port(primary))

    def is_synchronised():
        state = replica.info()  # a full sync is durable only once the replica has rewritten its AOF
        return (
            primary.info("replication").get("slave0", {}).get("state") == "online"
            and state["master_link_status"] == "up"
            and not (state["aof_rewrite_in_progress"] or state["aof_rewrite_scheduled"])
        )

    wait_until(is_synchronised)
    primary.execute_command("FAILOVER")

    def is_demoted():
        with contextlib.suppress(redis.ConnectionError):
            state = primary.info("replication")
            return state["role"] == "slave" and state["master_failover_state"] == "no-failover"

    wait_until(is_demoted)


@contextlib.contextmanager
def override_config(client, name, value):
    original_value = client.config_get(name)[name]
    client.config_set(name, value)
    try:
        yield
    finally:
        client.config_set(name, original_value)


def hold_at_memory_limit(client):
    """Lower `maxmemory` so far that no deletion brings Redis back under it."""
    return override_config(client, "maxmemory", 1)
