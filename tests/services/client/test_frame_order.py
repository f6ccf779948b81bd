"""The order of `end_track` and a client's frames, and frames whose ids are reused."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from rangeline import AsyncClient, Frame
from rangeline.services.cli.output.predictions import print_prediction
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.services.streams.keys import RESULTS
from rangeline.shared.errors import NotFoundError
from support.faulty_link import connect_through_link
from support.harness import create_client, run_service, wait_until


def is_accepted(client, track, frame_id):
    try:
        return bool(client.result(track, frame_id))
    except NotFoundError:
        return False


@pytest.mark.parametrize("in_flight", [1, 32])
def test_end_track_in_source_follows_its_frames(client, pixels, track, in_flight):
    frame_counts = []

    def generate_frames():
        for _ in range(5):  # each use of the name has the same frame ids
            yield from (Frame(pixels[index], track, "rlat", id=str(index)) for index in range(3))
            frame_counts.append(client.end_track(track))

    results = list(client.stream(generate_frames(), in_flight=in_flight))
    assert [(result.chips, result.duplicate) for result in results] == 5 * [
        (chip_count, False) for chip_count in (1, 2, 3)
    ]
    assert frame_counts == [3] * 5


@pytest.mark.parametrize("in_flight", [1, 32])
def test_end_track_in_async_source_or_task_follows_its_frames(stack, pixels, track, in_flight):
    async def stream_tracks():
        async with AsyncClient(stack.host, stack.port) as client:
            end_tasks = []

            async def generate_frames():
                end_tasks.append(asyncio.create_task(client.end_track(track)))
                yield Frame(pixels[0], track, "rlat")  # the task starts after this yield
                assert await end_tasks[0] == 1
                for chip in pixels[:3]:
                    yield Frame(chip, track, "rlat")
                assert await client.end_track(track) == 3

            results = client.stream(generate_frames(), in_flight=in_flight)
            return [result.chips async for result in results]

    assert asyncio.run(stream_tracks()) == [1, 1, 2, 3]


def test_end_track_in_other_thread_follows_resent_frames(stack, pixels, track):
    is_exhausted = threading.Event()

    def generate_frames(link):
        link.drop_requests()
        yield from (Frame(chip, track, "rlat") for chip in pixels[:8])
        is_exhausted.set()

    with (
        connect_through_link(stack, "ingest", 8_000_000) as (sender, link),
        ThreadPoolExecutor() as threads,
    ):
        sender.send(Frame(pixels[0], track, "rlat"))
        results = threads.submit(list, sender.stream(generate_frames(link)))
        assert is_exhausted.wait(30)
        link.disconnect_all()
        assert sender.end_track(track) == 9
        assert [result.chips for result in results.result()] == [*range(2, 10)]


def test_end_track_returns_after_stream_is_closed_with_frames_in_transit(stack, pixels, track):
    with connect_through_link(stack, "ingest", 4_000_000) as (sender, _):
        results = sender.stream(Frame(chip, track, "rlat") for chip in pixels[:32])
        next(results)
        results.close()
        sender.end_track(track)
        assert sender.send(Frame(pixels[0], track, "rlat")).chips == 1


def test_retried_end_track_does_not_end_later_track(stack, client, pixels, track):
    with connect_through_link(stack, "ingest") as (sender, link), ThreadPoolExecutor() as threads:
        sender.send(Frame(pixels[0], track, "rlat", id="first"))
        link.drop_responses()
        end_future = threads.submit(sender.end_track, track)
        wait_until(lambda: client.submit(Frame(pixels[0], track, "rlat", id="first")))
        link.disconnect_all()
        assert end_future.result() == 1
    assert client.send(Frame(pixels[1], track, "rlat")).chips == 2


def test_reused_id_is_marked_as_duplicate(client, pixels, track, capsys):
    frames = [Frame(chip, track, "rlat", id="same") for chip in (pixels[0], pixels[-1])]
    original, repeated_in_flight = client.stream(frames)
    assert not original.duplicate
    expected = replace(original, duplicate=True)
    assert [repeated_in_flight, *client.stream(frames[1:]), client.send(frames[1])] == [
        expected
    ] * 3
    assert client.result(track, "same") == original

    for result in original, expected:
        print_prediction("chip", result, as_json=False)
    print_prediction("chip", expected, as_json=True)
    lines = capsys.readouterr().out.splitlines()
    assert ["duplicate" in line for line in lines[:2]] == [False, True]
    assert '"duplicate":true' in lines[2]


def test_id_of_rejected_frame_can_be_reused_in_flight(client, pixels, track):
    chips = b"not a chip", pixels[0]
    rejected, accepted = client.stream(Frame(chip, track, "rlat", id="same") for chip in chips)
    assert rejected.error
    assert (accepted.error, accepted.chips, accepted.duplicate) == (None, 1, False)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_resend_after_lost_receipt_is_not_marked(stack, client, pixels, track, is_streamed):
    frame = Frame(pixels[1], track, id="resent")
    with connect_through_link(stack, "ingest") as (sender, link), ThreadPoolExecutor() as threads:
        sender.send(Frame(pixels[0], track, "rlat"))
        link.drop_responses()
        send_future = threads.submit(
            lambda: next(sender.stream([frame])) if is_streamed else sender.send(frame)
        )
        wait_until(lambda: is_accepted(client, track, frame.id))
        link.disconnect_all()
        assert (send_future.result().chips, send_future.result().duplicate) == (2, False)


def test_resent_ids_with_expired_results_get_errors(settings, pixels):
    frames = [Frame(pixels[index], "t", "rlat", id=str(index)) for index in range(4)]
    with (
        run_service("ingest", settings),
        run_service("inference", settings),
        create_client(settings) as client,
    ):
        list(client.stream(frames[:2]))
        connect_redis(settings).xtrim(RESULTS, maxlen=0, approximate=False)
        results = list(client.stream(frames))
    assert all("has expired" in result.error and result.duplicate for result in results[:2])
    assert [(result.chips, result.error) for result in results[2:]] == [(3, None), (4, None)]


@pytest.mark.parametrize("method_name", ["submit", "send"])
def test_async_end_track_follows_concurrent_call(stack, pixels, track, method_name):
    async def count_frames():
        async with AsyncClient(stack.host, stack.port) as client:
            for _ in range(40):
                await client.submit(Frame(pixels[0], track, "rlat"))
                last_call = getattr(client, method_name)(Frame(pixels[1], track, "rlat"))
                _, frame_count = await asyncio.gather(last_call, client.end_track(track))
                assert frame_count == 2

    asyncio.run(count_frames())
