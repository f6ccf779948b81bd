"""The Python client under asyncio, invalid arguments, timeouts and Ctrl-C."""

import asyncio
import itertools
import sys
import threading
import time
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from rangeline import AsyncClient, Client, Frame
from rangeline.protos.v1 import common_pb2
from rangeline.services.api.conversions import decode_chip_message
from rangeline.services.client.frames import write_chip
from rangeline.services.client.in_flight import InFlightLimiter
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.shared.errors import InvalidInputError, NotFoundError, UnavailableError
from rangeline.shared.read_options import Reading
from support.harness import (
    RANGELINE,
    create_client,
    create_settings,
    run_local_redis,
    run_process,
    run_service,
    wait_until,
)

IDLE_PIPELINE = SimpleNamespace(max_transfer_s=0, last_error=None)


def run_with_async_client(stack, run_scenario):
    async def run_client():
        async with AsyncClient(stack.host, stack.port) as client:
            return await run_scenario(client)

    return asyncio.run(run_client())


def test_async_client_matches_sync_client_when_the_source_reuses_its_buffer(
    stack, client, pixels, track
):
    chips = pixels[::8]

    async def generate_items():
        buffer = np.empty_like(chips[0])
        for chip in chips:
            buffer[:] = chip
            yield buffer

    async def run_scenario(async_client):
        async with async_client.watch(track) as watch:
            frames = (Frame(chip, track, "rlat") async for chip in generate_items())
            streamed = [result async for result in async_client.stream(frames)]
            assert [await anext(watch) for _ in chips] == streamed
        assert await async_client.end_track(track) == len(chips)
        with pytest.raises(NotFoundError):
            await async_client.recognize(chips[0], model="absent")
        return [
            [streamed[-1]],
            [
                answer
                async for answer in async_client.recognize_many(generate_items(), model="rlat")
            ],
            [answer async for answer in async_client.recognize_many(chips, model="rlat")],
            await asyncio.gather(*(async_client.recognize(chip, model="rlat") for chip in chips)),
        ]

    individual_answers = list(client.recognize_many(chips, model="rlat"))
    expected = [
        [client.recognize(chips, model="rlat")],
        individual_answers,
        individual_answers,
        individual_answers,
    ]
    for answers, expected_answers in zip(
        run_with_async_client(stack, run_scenario), expected, strict=True
    ):
        for answer, expected_answer in zip(answers, expected_answers, strict=True):
            assert answer.probabilities == pytest.approx(expected_answer.probabilities, abs=1e-4)


def test_async_source_error_is_raised_after_its_results(stack, pixels, track):
    async def generate_items():
        yield Frame(pixels[0], track, "rlat")
        raise OSError("unplugged")

    async def run_scenario(async_client):
        results = async_client.stream(generate_items())
        assert (await anext(results)).chips == 1
        with pytest.raises(OSError, match="unplugged"):
            await anext(results)

    run_with_async_client(stack, run_scenario)


def test_cancelling_an_idle_stream_or_watch_leaks_no_thread(stack, pixels, track):
    async def generate_items():
        yield Frame(pixels[0], track, "rlat")
        await asyncio.Event().wait()

    async def cancel_second_read(results):
        await anext(results)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(results), 0.05)

    async def run_scenario(async_client):
        initial_threads = set(threading.enumerate())
        async with async_client.watch(track) as watch:
            await cancel_second_read(async_client.stream(generate_items()))
            await cancel_second_read(watch)
        await asyncio.to_thread(
            wait_until,
            lambda: (
                not any(thread.daemon for thread in set(threading.enumerate()) - initial_threads)
            ),
            20,
        )

    run_with_async_client(stack, run_scenario)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda client, chip: client.send(chip), "expected a Frame"),
        (lambda client, chip: list(client.stream([chip])), "expected a Frame"),
        (
            lambda client, chip: client.send(Frame(chip, "t", capture_time=time.time())),
            "must be a datetime",
        ),
        (lambda client, chip: client.recognize(chip, model=None), "NAME@VERSION"),
        (lambda client, chip: client.recognize_many(chip, model="rlat"), "call `recognize`"),
        (lambda client, chip: client.recognize_many("chip.npy", model="rlat"), "call `recognize`"),
        (lambda client, chip: Client("127.0.0.1:50051"), "Set the port separately"),
        (
            lambda client, chip: client.watch(after="1-1", from_start=True),
            "from_start=True conflict",
        ),
        (
            lambda client, chip: client.recognize(np.ma.masked_array(chip, True), model="rlat"),
            "masked",
        ),
        (lambda client, chip: Client(addresses={"ingets": "127.0.0.1:1"}), "Did you mean 'ingest'"),
        (lambda client, chip: Client(timeout_s=float("nan")), "timeout_s must be greater than 0"),
        (lambda client, chip: Client(port="first"), "port=first"),
        (lambda client, chip: Client(tls_certificate="absent.pem"), "absent.pem cannot be read"),
    ],
)
def test_invalid_argument_is_rejected_with_its_cause(client, pixels, invalid_call, message):
    with pytest.raises(InvalidInputError, match=message):
        invalid_call(client, pixels[0])


def test_port_of_another_service_is_detected(stack, pixels):
    with Client(stack.host, stack.port + 1) as client, pytest.raises(InvalidInputError) as raised:
        client.submit(Frame(pixels[0], "t", "rlat"))
    assert "is not Rangeline's ingest" in str(raised.value)


def test_redis_outage_is_distinguished_from_a_service_outage(tmp_path):
    settings = create_settings(tmp_path)
    with (
        run_process([*RANGELINE, "serve", "jobs"], settings),
        create_client(settings, timeout_s=1) as client,
    ):

        def get_error_message():
            with pytest.raises(UnavailableError) as raised:
                client.jobs.list()
            return str(raised.value)

        wait_until(lambda: "Redis cannot be reached" in get_error_message())
        assert "rangeline up" not in get_error_message()


def test_service_reason_for_unavailable_is_reported(settings, pixels):
    frame = Frame(pixels[0], "t", "rlat")
    with run_local_redis(create_settings(settings.home)) as (url, _):
        settings = replace(settings, redis_url=url)
        with run_service("ingest", settings), run_service("inference", settings):
            connect_redis(settings).config_set("min-replicas-to-write", 1)
            with create_client(settings, timeout_s=1.5) as client:
                for submit_frame in client.submit, lambda frame: list(client.stream([frame])):
                    with pytest.raises(UnavailableError, match="NOREPLICAS") as raised:
                        submit_frame(frame)
                    assert "rangeline up" not in str(raised.value)


@pytest.mark.parametrize("dtype", ["i1", "<i2", ">i2", "<i4", "<u4", "<i8", "<u8"])
def test_integer_array_keeps_its_type_on_the_wire(pixels, dtype):
    magnitudes = np.abs(pixels[0])
    array = (magnitudes / magnitudes.max() * 100).astype(dtype)
    model_reading = Reading(scaling="power", forms=(f"{8 * array.itemsize}-bit npy",))
    write_chip(array, Reading(), message := common_pb2.Chip())
    assert decode_chip_message(message, model_reading).pixels == pytest.approx(
        np.sqrt(array, dtype="f4")
    )


def test_each_long_wait_logs_one_warning(settings, sim_few, caplog, monkeypatch):
    caplog.set_level("WARNING", "rangeline")  # a test of `top` may have raised it
    for module in "connection", "in_flight", "jobs":
        monkeypatch.setattr(f"rangeline.services.client.{module}.LONG_WAIT_S", 0)
    with create_client(settings, timeout_s=1) as client:
        with run_service("jobs", settings):
            job = client.jobs.train("rlat", data=sim_few.root, name="idle", epochs=3)
            assert job.training.recipe == {"epochs": 3}
            list(itertools.islice(client.jobs.follow(job.id), 3))
        with pytest.raises(UnavailableError):
            client.jobs.list()
    with pytest.raises(UnavailableError, match="no response within"):
        next(
            InFlightLimiter(1, 0.01, IDLE_PIPELINE).stream_responses(
                [1], lambda _: Future(), lambda: None
            )
        )
    queue_warning, retry_warning, timeout_warning = caplog.messages
    assert "no worker has claimed it" in queue_warning
    assert f"jobs at {settings.get_address('jobs')} cannot answer" in retry_warning
    assert "rangeline top" in timeout_warning


def test_ctrl_c_at_any_moment_ends_a_stream():
    """Python raises KeyboardInterrupt just after a C call returns, so inject it after each one."""

    def send_item(_):
        (future := Future()).set_result(None)
        return future

    def run_interrupted_stream(call_count, is_interrupted):
        calls = itertools.count()

        def raise_interrupt(frame, event, _):
            if event == "c_return" and next(calls) == call_count:
                raise KeyboardInterrupt

        answers = InFlightLimiter(2, 1, IDLE_PIPELINE).stream_responses(
            itertools.count(), send_item, lambda: None
        )
        next(answers)
        try:
            sys.setprofile(raise_interrupt)
            all(answer is None for answer in answers)
        except KeyboardInterrupt:
            is_interrupted.set()

    for call_count in range(40):
        is_interrupted = threading.Event()
        threading.Thread(
            target=run_interrupted_stream, args=(call_count, is_interrupted), daemon=True
        ).start()
        assert is_interrupted.wait(10), f"it hangs after call {call_count}"
