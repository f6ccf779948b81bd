"""Load shedding, deadlines, fairness and limits under overload."""

import contextlib
import signal
import time

import grpc
import msgspec
import pytest

from rangeline import Frame
from rangeline.protos.v1 import inference_pb2, inference_pb2_grpc
from rangeline.services.api.status_codes import get_retry_hint_s
from rangeline.services.client.frames import write_target
from rangeline.services.runtime.handlers import MAX_OPEN_COUNTS
from rangeline.shared.errors import InvalidInputError, OverloadedError
from rangeline.shared.read_options import DEFAULT_READING
from support.harness import create_client, read_metric, run_service, wait_until


@pytest.fixture
def stub(stack):
    with grpc.insecure_channel(stack.get_address("inference")) as channel:
        yield inference_pb2_grpc.InferenceStub(channel)


def build_request(chips, model):
    write_target(chips, model, DEFAULT_READING, request := inference_pb2.RecognizeRequest())
    return request


def get_processed_target_count(stack):
    return read_metric(stack, "inference", "batch_size_sum")


def test_excess_calls_get_a_retry_hint_and_the_rest_correct_results(client, stub, pixels):
    targets = [[chip[16:48, 16:48]] * 30 for chip in pixels[::8]]
    expected = list(client.recognize_many(targets, model="sarnet"))
    requests = [build_request(target, "sarnet") for target in targets] * 10
    calls = [stub.Recognize.future(request) for request in requests]
    assert client.recognize(pixels[0], model="rlat").chips == 1
    rejected = [call for call in calls if call.exception()]
    assert 0 < len(rejected) < len(calls)
    assert {(call.code(), get_retry_hint_s(call)) for call in rejected} == {
        (grpc.StatusCode.RESOURCE_EXHAUSTED, 0.1)
    }
    for call, answer in zip(calls, expected * 10, strict=True):
        if call not in rejected:
            actual = call.result().recognition.probabilities
            assert actual == pytest.approx([*answer.probabilities.values()], abs=1e-5)
    assert stub.Recognize(requests[0]).recognition.chips == 30


def test_targets_whose_deadline_expires_in_the_queue_are_skipped(stack, client, stub, pixels):
    small_chip = pixels[0][24:40, 24:40]
    client.recognize([small_chip] * 50, model="both")
    initial_count = get_processed_target_count(stack)
    # A stream's targets are never rejected, so all of these are queued.
    targets = [build_request([small_chip] * 200, "both")] * 60
    request = inference_pb2.RecognizeStreamRequest(targets=targets)
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        list(stub.RecognizeStream(iter([request]), timeout=0.3))
    client.recognize(small_chip, model="both")
    assert get_processed_target_count(stack) - initial_count < 30


def test_long_request_does_not_starve_other_callers(stack, client, stub, pixels):
    small_chip = pixels[0][24:40, 24:40]
    initial_count = get_processed_target_count(stack)
    request = inference_pb2.RecognizeStreamRequest(
        targets=[build_request([small_chip] * 16, "both")] * 800
    )
    long_call = stub.RecognizeStream(iter([request]))
    wait_until(lambda: get_processed_target_count(stack) > initial_count)
    assert stub.Recognize(build_request(small_chip, "both")).recognition.chips == 1
    assert get_processed_target_count(stack) - initial_count < 800
    long_call.cancel()


def test_unary_calls_queued_in_grpc_are_batched(settings, pixels):
    request = build_request(pixels[0][24:40, 24:40], "rlat")
    with (
        run_service("inference", settings) as server,
        grpc.insecure_channel(settings.get_address("inference")) as channel,
    ):
        recognize = inference_pb2_grpc.InferenceStub(channel).Recognize
        for _ in range(10):
            recognize(request)
        server.send_signal(signal.SIGSTOP)
        calls = [recognize.future(request) for _ in range(100)]
        time.sleep(0.2)
        server.send_signal(signal.SIGCONT)
        assert {call.code() for call in calls} == {grpc.StatusCode.OK}
        assert read_metric(settings, "inference", "batch_size_count") < 10 + 50


def test_stalled_watcher_does_not_block_other_clients(client, stub, pixels, track):
    stalled_watch = stub.Watch(inference_pb2.WatchRequest())
    next(stalled_watch)
    frames = (Frame(pixels[0], track.ljust(250, "."), "rlat") for _ in range(1500))
    assert [result.chips for result in client.stream(frames)] == list(range(1, 1501))
    stalled_watch.cancel()


def test_limits_on_tracks_streams_and_sizes_are_enforced(settings, pixels):
    settings = msgspec.structs.replace(settings, max_tracks=2)
    with (
        run_service("ingest", settings),
        run_service("inference", settings),
        create_client(settings, timeout_s=1) as client,
        contextlib.ExitStack() as watches,
    ):
        for name in "a", "b":
            client.submit(Frame(pixels[0], name, "rlat"))
        with pytest.raises(OverloadedError, match="2 tracks are alive"):
            client.submit(Frame(pixels[0], "c", "rlat"))
        client.end_track("a")
        assert client.submit(Frame(pixels[0], "c", "rlat"))

        with pytest.raises(InvalidInputError, match="256 printable"):
            client.submit(Frame(pixels[0], "c", id="x" * 257))
        with pytest.raises(InvalidInputError, match="cannot be a model's name"):
            client.recognize(pixels[0], model="../models/rlat")
        with pytest.raises(InvalidInputError, match="fewer or smaller"):
            client.recognize(bytes(33 << 20), model="rlat")

        for _ in range(MAX_OPEN_COUNTS["streams"]):
            watches.enter_context(client.watch())
        with pytest.raises(OverloadedError, match="streams are open"):
            client.watch()
        watches.close()
        wait_until(lambda: client.watch().close() is None)
