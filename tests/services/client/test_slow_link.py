"""The client's timeouts, over a 512 kbit/s link and with a hung server."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rangeline import Frame
from support.faulty_link import connect_through_link

BITS_PER_S = 512_000


@pytest.fixture(scope="module")
def chip(pixels):
    padded = np.pad(pixels[0], 32, mode="reflect").astype(np.complex64)
    assert padded.nbytes == 128 << 10
    return padded


def stream_frames(stack, chip):
    with connect_through_link(stack, "ingest", BITS_PER_S) as (client, link):
        results = client.stream(Frame(chip, "slow-stream", "rlat") for _ in range(7))
        return [result.chips for result in results], link.connection_count


def stream_targets(stack, chip):
    with connect_through_link(stack, "inference", BITS_PER_S) as (client, link):
        answers = client.recognize_many([chip] * 7, model="rlat")
        return [answer.chips for answer in answers], link.connection_count


def send_large_request(stack, chip):
    """Its transfer takes longer than both the shortest ping timeout and `timeout_s`."""
    with connect_through_link(stack, "inference", BITS_PER_S, timeout_s=10) as (client, _):
        return client.recognize([chip] * 6, model="rlat").chips


def send_to_hung_server(stack, chip):
    with connect_through_link(stack, "ingest") as (client, link):
        client.send(Frame(chip, "hung", "rlat"))
        link.drop_requests()
        result = client.send(Frame(chip, "hung"))
        return result.chips, link.connection_count


def stream_to_hung_server(stack, chip):
    with connect_through_link(stack, "ingest") as (client, link):
        client.send(Frame(chip, "hung-stream", "rlat"))
        link.drop_requests()
        [result] = client.stream([Frame(chip, "hung-stream")])
        return result.chips, link.connection_count


def test_slow_link_is_tolerated_and_hung_connection_is_replaced(stack, chip):
    """The scenarios spend their time waiting, so they run concurrently, each on its own link."""
    expected = {
        stream_frames: ([1, 2, 3, 4, 5, 6, 7], 1),
        stream_targets: ([1] * 7, 1),
        send_large_request: 6,
        send_to_hung_server: (2, 2),
        stream_to_hung_server: (2, 2),
    }
    with ThreadPoolExecutor(len(expected)) as threads:
        futures = {scenario: threads.submit(scenario, stack, chip) for scenario in expected}
    assert {
        scenario: future.exception() or future.result() for scenario, future in futures.items()
    } == expected
