"""Every accepted frame gets a result, despite process, network and Redis faults."""

import asyncio
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

import faults
from rangeline import Frame
from rangeline.services.cli.launcher.status import is_serving
from rangeline.services.inference import stream_processor
from rangeline.services.inference.batcher import DynamicBatcher
from rangeline.services.inference.model_cache import ModelCache
from rangeline.services.inference.stream_processor import MAX_DELIVERIES, StreamProcessor
from rangeline.services.runtime.redis_client import connect_async_redis, connect_redis
from rangeline.services.streams import ResultReader
from rangeline.services.streams.keys import GROUP, QUEUE, RESULTS
from rangeline.shared.errors import ExpiredError, NotFoundError, OverloadedError, RangelineError
from support.harness import (
    create_client,
    create_settings,
    read_metric,
    run_cli,
    run_cli_json,
    run_local_redis,
    run_service,
    wait_until,
)


def approximate_probabilities(prediction):
    return pytest.approx(prediction.probabilities, abs=1e-5)


def test_every_frame_gets_one_ordered_result_under_every_fault(settings, pixels):
    fault_count = len(faults.FAULTS)
    summary = faults.run_fault_test(
        settings.home,
        pixels,
        "both",
        frame_count=500,
        fault_count=fault_count,
        seed=0,
        max_fault_duration_s=2,
    )
    assert summary["frames"] >= 500
    assert summary["faults"].keys() | {"fill disk"} == set(faults.FAULTS)  # it needs a mount


def test_stale_entries_are_claimed_and_a_poison_frame_becomes_a_dead_letter(settings, pixels):
    redis, queue = connect_redis(settings), QUEUE + "both@1"
    with run_service("ingest", settings), create_client(settings) as client:
        for number in range(4):
            client.submit(Frame(pixels[number], "t", "both", str(number)))
        [(_, pending)] = redis.xreadgroup(GROUP, "dead", {queue: ">"}, 2)
        redis.xclaim(queue, GROUP, "dead", 0, [pending[1][0]], retrycount=MAX_DELIVERIES)
        with run_service("inference", settings), client.watch("t", from_start=True) as watch:
            results = [next(watch) for _ in range(4)]
            assert [result.frame for result in results] == ["0", "1", "2", "3"]
            assert [result.error is None for result in results] == [True, False, True, True]
            assert results[0].probabilities == approximate_probabilities(
                client.recognize(pixels[0], model="both")
            )

            [dead_letter] = run_cli_json(settings, "dead-letters", "list")
            assert (dead_letter["frame"], dead_letter["error"]) == ("1", results[1].error)
            [resubmitted] = run_cli_json(settings, "dead-letters", "resubmit", "--all")
            assert next(watch) == client.result("t", resubmitted["frame"])
            assert client.result("t", resubmitted["frame"]).error is None
            with pytest.raises(NotFoundError, match="resubmitted"):
                client.resubmit(dead_letter["cursor"])
    assert redis.xlen(queue) == 0


def test_slow_replica_renews_its_claims(settings, pixels, monkeypatch):
    redis, queue, idle_ms = connect_redis(settings), QUEUE + "rlat@1", []
    with run_service("ingest", settings), create_client(settings) as client:
        client.submit(Frame(pixels[0], "t", "rlat"))

    async def process_one_batch():
        stopping, compute_scores = asyncio.Event(), DynamicBatcher.compute_scores

        async def compute_scores_slowly(batcher, entries):
            await asyncio.sleep(1)
            [pending_entry] = redis.xpending_range(queue, GROUP, "-", "+", 9)
            idle_ms.append(pending_entry["time_since_delivered"])
            stopping.set()
            return await compute_scores(batcher, entries)

        monkeypatch.setattr(DynamicBatcher, "compute_scores", compute_scores_slowly)
        monkeypatch.setattr(stream_processor, "_HEARTBEAT_INTERVAL_S", 0.05)
        # The full service's Open Inference Protocol stubs conflict with those of Triton's client.
        async_redis = connect_async_redis(settings)
        result_reader = ResultReader(async_redis, settings)
        processor = StreamProcessor(async_redis, ModelCache(settings), result_reader, settings)
        await processor.process_queues(stopping)

    asyncio.run(process_one_batch())
    assert idle_ms[0] < 1000
    assert redis.xlen(RESULTS) == 1


def test_dead_letter_can_be_resubmitted_after_its_model_is_restored(settings, pixels):
    [graph] = (settings.models_directory / "rlat/1").glob("*.onnx")
    graph_bytes = graph.read_bytes()
    graph.write_bytes(graph_bytes[:1000])
    with (
        run_service("ingest", settings),
        run_service("inference", settings),
        create_client(settings) as client,
    ):
        with pytest.raises(RangelineError, match="rlat@1 is damaged"):
            client.send(Frame(pixels[0], "t", "rlat"))
        client.end_track("t")
        graph.write_bytes(graph_bytes)
        [dead_letter] = client.dead_letters()
        resubmitted = client.result(*client.resubmit(dead_letter.cursor))
        assert resubmitted.track == f"t~{dead_letter.cursor}"
        assert resubmitted.probabilities == approximate_probabilities(
            client.recognize(pixels[0], model="rlat")
        )


def test_queued_frames_never_expire_and_an_expired_cursor_is_reported(settings, pixels):
    settings = msgspec.structs.replace(settings, max_backlog=3, track_ttl_s=2, result_ttl_s=2)
    with run_service("ingest", settings), create_client(settings) as client:
        for number in range(3):
            client.submit(Frame(pixels[number], "t", "rlat", str(number)))
        with (
            create_client(settings, timeout_s=2.5) as short_timeout_client,
            pytest.raises(OverloadedError),
        ):
            short_timeout_client.submit(Frame(pixels[3], "t", "rlat"))
        with run_service("inference", settings):
            results = [client.result("t", str(number)) for number in range(3)]
            assert [result.chips for result in results] == [1, 2, 3]
            wait_until(lambda: connect_redis(settings).xlen(RESULTS) == 0)
            with pytest.raises(ExpiredError, match="may have been missed"):
                client.watch(after=results[0].cursor)
    wait_until(lambda: not connect_redis(settings).keys("*track:*"))


def test_senders_on_two_replicas_build_one_track_history(settings, pixels):
    second_settings = create_settings(settings.home, redis_url=settings.redis_url)

    def stream_frames(replica, numbers):
        addresses = {"ingest": replica.get_address("ingest")}
        with create_client(settings, addresses=addresses) as client:
            frames = (Frame(pixels[number], "t", "both", str(number)) for number in numbers)
            return list(client.stream(frames, in_flight=2))

    with (
        run_service("ingest", settings),
        run_service("ingest", second_settings),
        run_service("inference", settings),
        ThreadPoolExecutor() as executor,
        create_client(settings) as client,
    ):
        results_by_sender = executor.map(
            stream_frames, [settings, second_settings], [range(0, 40, 2), range(1, 40, 2)]
        )
        results = sorted(itertools.chain(*results_by_sender), key=lambda result: result.chips)
        assert [result.chips for result in results] == list(range(1, 41))
        ordered_chips = [pixels[int(result.frame)] for result in results]
        for chip_count in 1, 7, 40:
            direct = client.recognize(ordered_chips[:chip_count], model="both")
            assert results[chip_count - 1].probabilities == approximate_probabilities(direct)


def test_readiness_follows_redis_and_an_eviction_policy_is_rejected(settings):
    redis_settings = create_settings(settings.home)
    with run_local_redis(redis_settings) as (url, server):
        settings = msgspec.structs.replace(settings, redis_url=url)
        with run_service("inference", settings):
            server.send_signal(signal.SIGSTOP)
            try:
                wait_until(lambda: not is_serving("inference", settings))
            finally:
                server.send_signal(signal.SIGCONT)
            wait_until(lambda: is_serving("inference", settings))
        connect_redis(settings).config_set("maxmemory-policy", "allkeys-lru")
        for name in "ingest", "inference":
            completed = run_cli(settings, "serve", name)
            assert completed.returncode == 1
            assert "noeviction" in completed.stderr


def test_sigterm_completes_in_flight_work(settings, pixels):
    redis, queue = connect_redis(settings), QUEUE + "both@1"
    with run_service("ingest", settings), create_client(settings) as client:
        for number in range(400):
            client.submit(Frame(pixels[number % 9], "t", "both"))
        with run_service("inference", settings) as inference, ThreadPoolExecutor() as executor:
            slow_call = executor.submit(client.recognize, [pixels[0]] * 900, model="sarnet")
            wait_until(lambda: read_metric(settings, "inference", "model_loaded", model="sarnet"))
            inference.terminate()
            assert inference.wait(30) == 0
            assert slow_call.result().chips == 900
    assert redis.xpending(queue, GROUP)["pending"] == 0
    assert redis.xlen(RESULTS) + redis.xlen(queue) == 400
