"""Load profiles, and the throughput, CPU time and latency of a server under one."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class LoadProfile(NamedTuple):
    name: str
    chips_per_request: int
    in_flight: int
    """The number of concurrent requests."""
    sends_sequences: bool = False
    """Whether requests hold preprocessed sequences instead of chips."""


SINGLE = LoadProfile("1 in flight", 1, 1)
CONCURRENT = LoadProfile("32 in flight", 1, 32)
BATCHED = LoadProfile("16 a request", 16, 2)
WINDOWS = LoadProfile("32 windows", 1, 32, sends_sequences=True)


@dataclass(frozen=True)
class Server:
    send_requests: Callable[[Iterator[np.ndarray]], Iterator[object]]
    """Takes each request's chips, and yields its probabilities in the same order."""
    processes: list


class Measurement(NamedTuple):
    chips_per_s: float
    cpu_us_per_chip: float
    p50_ms: float
    p99_ms: float


def read_cpu_s(pids):
    """Sum the CPU clocks of `pids`. The counters under /proc have only 10 ms resolution."""
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in pids)


def measure_server(server, requests, duration_s):
    """Send `requests` to `server` in a cycle for `duration_s`, and return a `Measurement`."""
    send_times_s, latencies_s, pids = deque(), [], [process.pid for process in server.processes]

    def generate_requests():
        for request in itertools.cycle(requests):
            send_times_s.append(time.perf_counter())
            if send_times_s[-1] > started_s + duration_s:
                return
            yield request

    started_s, cpu_before_s = time.perf_counter(), read_cpu_s(pids)
    for _ in server.send_requests(generate_requests()):
        latencies_s.append(time.perf_counter() - send_times_s.popleft())
    chip_count = len(latencies_s) * len(requests[0])
    return Measurement(
        chip_count / (time.perf_counter() - started_s),
        (read_cpu_s(pids) - cpu_before_s) / chip_count * 1e6,
        *np.percentile(latencies_s, [50, 99]) * 1e3,
    )


def create_unary_sender(call, in_flight):
    """Return a `Server.send_requests` that keeps `in_flight` blocking calls of `call` running."""

    def send_requests(requests):
        with ThreadPoolExecutor(in_flight) as threads:
            pending_futures = deque()
            for request in requests:
                pending_futures.append(threads.submit(call, request))
                if len(pending_futures) == in_flight:
                    yield pending_futures.popleft().result()
            yield from (future.result() for future in pending_futures)

    return send_requests if in_flight > 1 else lambda requests: map(call, requests)


def create_stream_sender(method, encode, decode, in_flight):
    """Return a `Server.send_requests` that sends each request as one gRPC stream message."""

    def send_requests(requests):
        semaphore = threading.Semaphore(in_flight - 1)

        def generate_messages():
            for request in requests:
                yield encode(request)
                semaphore.acquire()

        for response in method(generate_messages()):
            yield decode(response)
            semaphore.release()

    return send_requests
