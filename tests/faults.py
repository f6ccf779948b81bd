"""Streams numbered frames through two replicas of each service while injecting random faults.

The test suite runs a short version. For a long run, with a model under RANGELINE_HOME:

    python tests/faults.py MODEL --data DIR --frames 100000 --faults 50
"""

import contextlib
import itertools
import random
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pytest
import typer

from rangeline import Frame
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.services.runtime.redis_config import get_local_password
from rangeline.services.runtime.redis_errors import REDIS_OUTAGE_ERRORS
from rangeline.services.streams.keys import QUEUE, RESULTS
from rangeline.shared.preprocessing import crop_centre
from rangeline.shared.settings import Settings
from rangeline.training.data import load_dataset
from support.harness import create_client, create_settings, run_local_redis, run_service, wait_until
from support.redis_faults import Proxy, fail_over, hold_at_memory_limit, make_standby_settings
from support.small_disk import SmallDisk, mount_small_disk

SENDER_COUNT, TRACKS_PER_SENDER = 2, 8
FAULTS = [
    "kill ingest",
    "kill inference",
    "kill redis",
    "pause ingest",
    "pause inference",
    "pause redis",
    "disconnect clients",
    "disconnect redis",
    "fail over redis",
    "fill memory",
    "fill disk",
]
DISK_MIB = 2048


class Replica:
    """A restartable process. `start` returns a context manager that yields it."""

    def __init__(self, start):
        self._start, self._exit_stack = start, contextlib.ExitStack()
        self._process = self._exit_stack.enter_context(start())

    def close(self):
        self._exit_stack.close()

    def has_exited(self):
        return self._process.poll() is not None

    def kill_and_restart(self):
        self._process.kill()
        self.close()
        self._process = self._exit_stack.enter_context(self._start())

    def pause_process(self, duration_s):
        self._process.send_signal(signal.SIGSTOP)
        time.sleep(duration_s)
        self._process.send_signal(signal.SIGCONT)


class RedisNode(NamedTuple):
    settings: Settings
    disk: SmallDisk | None
    replica: Replica


@contextlib.contextmanager
def run_redis(settings):
    with run_local_redis(settings) as (_, process):
        yield process


def resize_disk(disk, size_bytes):
    subprocess.run(["mount", "-o", f"remount,size={size_bytes}", disk.root], check=True)


class Cluster(contextlib.ExitStack):
    """Two replicas each of ingest and inference, and a Redis primary and standby, all proxied."""

    def __init__(self, home, **overrides):
        super().__init__()
        self.faults = list(FAULTS)
        self._replicas = defaultdict(list)
        self._start_redis_pair(Path(home))
        self._redis_proxy = self.enter_context(Proxy([self._primary.settings.redis_port]))
        url = f"redis://:{get_local_password(self._primary.settings)}@{self._redis_proxy.address}"
        replica_settings = [create_settings(home, redis_url=url, **overrides) for _ in range(2)]
        for name, settings in itertools.product(("ingest", "inference"), replica_settings):
            self._replicas[name].append(self._start_replica(partial(run_service, name, settings)))
        self._settings = replica_settings[0]
        self._proxies = {
            name: self.enter_context(
                Proxy([settings.port + offset for settings in replica_settings])
            )
            for offset, name in enumerate(("ingest", "inference"))
        }

    def _start_replica(self, start):
        return self.enter_context(contextlib.closing(Replica(start)))

    def _start_redis_pair(self, home):
        disks = [None, None]
        try:
            disks = [
                self.enter_context(mount_small_disk(home / f"redis-{index}", DISK_MIB))
                for index in range(2)
            ]
        except pytest.skip.Exception:
            self.faults.remove("fill disk")
        primary = create_settings(home / "redis-0", redis_fsync="always")
        self._primary = RedisNode(
            primary, disks[0], self._start_replica(partial(run_redis, primary))
        )
        standby = make_standby_settings(primary, home / "redis-1")
        self._standby = RedisNode(
            standby, disks[1], self._start_replica(partial(run_redis, standby))
        )
        self._replicas["redis"] = [self._primary.replica]

    def create_client(self):
        addresses = {name: proxy.address for name, proxy in self._proxies.items()}
        return create_client(self._settings, addresses=addresses, timeout_s=120)

    def inject_fault(self, fault, rng, max_duration_s):
        match fault.split():
            case "kill", name:
                rng.choice(self._replicas[name]).kill_and_restart()
            case "pause", name:
                rng.choice(self._replicas[name]).pause_process(rng.uniform(0.1, max_duration_s))
            case "disconnect", "clients":
                for proxy in self._proxies.values():
                    proxy.abort_connections()
            case "disconnect", "redis":
                with (
                    contextlib.suppress(*REDIS_OUTAGE_ERRORS),
                    connect_redis(self._settings) as redis,
                ):
                    redis.client_kill_filter(_type="normal")
            case "fail", "over", "redis":
                self._fail_over(rng.uniform(0.1, max_duration_s))
            case "fill", "memory":
                self._fill_memory(rng.uniform(0.1, max_duration_s))
            case "fill", "disk":
                self._fill_disk(rng.uniform(0.1, max_duration_s))

    def _fail_over(self, delay_s):
        """Promote the standby, and redirect new connections `delay_s` later. Old ones stay open."""
        with (
            connect_redis(self._primary.settings) as primary,
            connect_redis(self._standby.settings) as standby,
        ):
            fail_over(primary, standby)
            self._primary, self._standby = self._standby, self._primary
            self._replicas["redis"] = [self._primary.replica]
            time.sleep(delay_s)
            self._redis_proxy.ports = [self._primary.settings.redis_port]
            # Recovery is awaited, or a later fault could hide a failure by closing the sockets.
            result_count = standby.xlen(RESULTS)
            wait_until(lambda: standby.xlen(RESULTS) > result_count)

    def _fill_memory(self, duration_s):
        """Hold Redis at its memory limit, and assert that the queued frames are still processed."""
        with connect_redis(self._primary.settings) as redis, hold_at_memory_limit(redis):
            time.sleep(duration_s)
            wait_until(lambda: not any(map(redis.xlen, redis.keys(QUEUE + "*"))))

    def _fill_disk(self, duration_s):
        """Redis exits when it cannot append to its AOF, and is restarted once space is freed."""
        _, disk, replica = self._primary
        resize_disk(disk, shutil.disk_usage(disk.root).used + (64 << 20))  # less to fill
        disk.fill()
        wait_until(replica.has_exited)
        time.sleep(duration_s)
        disk.free()
        resize_disk(disk, DISK_MIB << 20)
        replica.kill_and_restart()


def stream_frames(cluster, track_prefix, chips, model, should_send):
    """Stream frames 0, 1, ... while `should_send(frame_number)`, and return their results."""
    frames = (
        Frame(
            chips[number % len(chips)],
            f"{track_prefix}{number % TRACKS_PER_SENDER}",
            model,
            str(number),
        )
        for number in itertools.takewhile(should_send, itertools.count())
    )
    with cluster.create_client() as client:
        return list(client.stream(frames, in_flight=256))


def run_fault_test(home, chips, model, *, frame_count, fault_count, seed, max_fault_duration_s=7):
    """Stream at least `frame_count` frames while injecting faults, and return summary statistics.

    Asserts that every frame has exactly one result, in track order, with the probabilities of a
    fault-free run.
    """
    rng, faults_finished = random.Random(seed), threading.Event()
    sender_indices = range(SENDER_COUNT)
    with (
        Cluster(home, max_results=10**7) as cluster,
        ThreadPoolExecutor(SENDER_COUNT + 1) as executor,
    ):
        faults = list(itertools.islice(itertools.cycle(cluster.faults), fault_count))
        rng.shuffle(faults)
        sent_count = 0

        def should_send(number):
            nonlocal sent_count
            sent_count = max(sent_count, number * SENDER_COUNT)
            if number * SENDER_COUNT >= frame_count:
                time.sleep(0.005)  # further frames only keep traffic in flight until the last fault
            return number * SENDER_COUNT < frame_count or not faults_finished.is_set()

        def collect_results(watch):
            return list(itertools.takewhile(lambda result: result.track != "last", watch))

        with cluster.create_client() as client, client.watch() as watch:
            watcher = executor.submit(collect_results, watch)
            senders = [
                executor.submit(stream_frames, cluster, f"{index}/", chips, model, should_send)
                for index in sender_indices
            ]
            try:
                for index, fault in enumerate(faults):
                    time.sleep(rng.uniform(0.1, 1))
                    while sent_count < frame_count * index / fault_count and not senders[0].done():
                        time.sleep(0.05)
                    print(f"frame {sent_count:,}: {fault}", flush=True)
                    cluster.inject_fault(fault, rng, max_fault_duration_s)
            finally:
                faults_finished.set()
            results_by_sender = [sender.result() for sender in senders]
            client.send(Frame(chips[0], "last", model))
            watched_results = watcher.result()
            assert not list(client.dead_letters())
        print("repeating the frames without faults", flush=True)
        expected_by_sender = [
            stream_frames(cluster, f"baseline {index}/", chips, model, len(results).__gt__)
            for index, results in enumerate(results_by_sender)
        ]

    all_results = [result for results in results_by_sender for result in results]
    get_track = attrgetter("track")  # a stable sort preserves the order within each track
    assert sorted(watched_results, key=get_track) == sorted(all_results, key=get_track)
    for results in results_by_sender:
        assert [result.frame for result in results] == [*map(str, range(len(results)))]
        assert all(result.chips == int(result.frame) // TRACKS_PER_SENDER + 1 for result in results)
    differences = [
        np.subtract([*actual.probabilities.values()], [*expected.probabilities.values()])
        for actual, expected in zip(all_results, itertools.chain(*expected_by_sender), strict=True)
    ]
    max_difference = np.abs(differences).max()
    assert max_difference < 1e-4
    return {
        "frames": len(all_results),
        "faults": dict(Counter(faults)),
        "maximum probability difference": float(max_difference),
        "maximum latency of an accepted frame, s": max(
            (result.answer_time_ns - result.accept_time_ns) / 1e9 for result in all_results
        ),
    }


def main(
    model: str,
    data: Annotated[Path, typer.Option(help="A directory of labelled chips.")],
    frames: int = 100_000,
    faults: int = 50,
    seed: int = 0,
):
    chips = [crop_centre(example.chip.pixels, 64, 64) for example in load_dataset(data).examples]
    with tempfile.TemporaryDirectory() as home:
        shutil.copytree(Settings.from_environment().models_directory, Path(home, "models"))
        print(run_fault_test(home, chips, model, frame_count=frames, fault_count=faults, seed=seed))


if __name__ == "__main__":
    typer.run(main)
