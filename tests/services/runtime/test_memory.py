"""Each service's peak memory under concurrent large requests, and after rejected ones."""

import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from rangeline.protos.v1 import common_pb2, cost_pb2, inference_pb2, ingest_pb2, jobs_pb2
from rangeline.services.api.conversions import write_array
from rangeline.services.api.status_codes import get_retry_hint_s
from support.harness import create_client, run_service, wait_until

pytestmark = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")

MAX_PEAK_MIB = 600
CALL_COUNT = 48
LARGE_SHAPE = (2048, 1536)  # 24 MiB of complex64
METHODS = {
    "ingest": ["/rangeline.v1.Ingest/Submit", "/rangeline.v1.Ingest/SubmitStream"],
    "inference": [
        "/rangeline.v1.Inference/Recognize",
        "/rangeline.v1.Inference/RecognizeStream",
        "/inference.GRPCInferenceService/ModelInfer",
    ],
    "cost": ["/rangeline.v1.Cost/Estimate"],
    "jobs": ["/rangeline.v1.Jobs/GetJob"],
}
SHARED_CONNECTION_METHODS = {METHODS["ingest"][1], METHODS["inference"][0]}
"""These are also called with all requests on one connection."""


def get_memory_mib(child, field):
    status = Path(f"/proc/{child.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) >> 10


def encode_request(method, pixels):
    chip = common_pb2.Chip()
    write_array(pixels, chip.array)
    frame = ingest_pb2.Frame(track="track", id="1", model="rlat", chip=chip)
    target = inference_pb2.RecognizeRequest(model="rlat", chips=[chip])
    match method.rpartition("/")[2]:
        case "Submit":
            request = ingest_pb2.SubmitRequest(frame=frame)
        case "SubmitStream":
            request = ingest_pb2.SubmitStreamRequest(frames=[frame])
        case "Recognize":
            request = target
        case "RecognizeStream":
            request = inference_pb2.RecognizeStreamRequest(targets=[target])
        case "ModelInfer":
            request = service_pb2.ModelInferRequest(model_name="rlat")
            request.inputs.add(name="chip", datatype="FP32", shape=[1, *pixels.shape, 2])
            request.raw_input_contents.append(chip.array.data)
        case "Estimate":
            request = cost_pb2.EstimateRequest()
            request.attachments.graphs["graph.onnx"] = chip.array.data
        case "GetJob":
            request = jobs_pb2.GetJobRequest(id="0" * pixels.nbytes)
    return request.SerializeToString()


def open_channel(address):
    """Open a channel with a TCP connection of its own."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
    return grpc.insecure_channel(address, options)


def send_request(channel, method, request):
    """Return the call's status code. A rejection for overload must carry a retry hint."""
    call = channel.stream_stream(method)(iter([request]), timeout=120)
    with suppress(grpc.RpcError):
        list(call)
    if call.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
        assert get_retry_hint_s(call), call.details()
    return call.code()


@pytest.fixture(scope="module")
def large_pixels():
    values = np.random.default_rng(0).random((*LARGE_SHAPE, 2), np.float32)
    return values.view(np.complex64)[..., 0]


@pytest.mark.parametrize("name", METHODS)
def test_concurrent_large_requests_stay_within_the_memory_bound(settings, large_pixels, name):
    with run_service(name, settings) as child, ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(CALL_COUNT))
        address = settings.get_address(name)
        channels = [stack.enter_context(open_channel(address)) for _ in range(CALL_COUNT)]
        for method in METHODS[name]:
            request = encode_request(method, large_pixels)
            expected = send_request(channels[0], method, request)
            assert expected is not grpc.StatusCode.RESOURCE_EXHAUSTED
            shared_channels = [channels[:1] * CALL_COUNT] * (method in SHARED_CONNECTION_METHODS)
            for used_channels in channels, *shared_channels:
                calls = [threads.submit(send_request, c, method, request) for c in used_channels]
                codes = [call.result() for call in calls]
                assert set(codes) - {grpc.StatusCode.RESOURCE_EXHAUSTED} == {expected}
                assert get_memory_mib(child, "VmHWM") < MAX_PEAK_MIB, method


def test_valid_large_requests_are_all_answered_within_the_memory_bound(settings, large_pixels):
    request = inference_pb2.RecognizeRequest(model="rlat")
    for chip in large_pixels.reshape(-1, 128, 128):
        write_array(chip, request.chips.add().array)
    encoded, address = request.SerializeToString(), settings.get_address("inference")

    def retry_until_admitted(_):
        with open_channel(address) as channel:
            while True:
                call = channel.unary_unary(METHODS["inference"][0]).future(encoded, timeout=120)
                if call.code() is not grpc.StatusCode.RESOURCE_EXHAUSTED:
                    return inference_pb2.RecognizeResponse.FromString(call.result())
                time.sleep(get_retry_hint_s(call))

    with run_service("inference", settings) as child, ThreadPoolExecutor(CALL_COUNT) as threads:
        responses = list(threads.map(retry_until_admitted, range(CALL_COUNT)))
        assert {response.recognition.chips for response in responses} == {len(request.chips)}
        assert get_memory_mib(child, "VmHWM") < MAX_PEAK_MIB


@pytest.mark.parametrize("name", ["ingest", "inference"])
def test_rejected_and_answered_requests_are_not_retained(settings, name):
    invalid_pixels = np.full((1024, 1024), np.nan, np.complex64)  # 8 MiB
    with run_service(name, settings) as child, open_channel(settings.get_address(name)) as channel:
        for method in METHODS[name]:
            request, is_stream = encode_request(method, invalid_pixels), method.endswith("Stream")
            expected = grpc.StatusCode.OK if is_stream else grpc.StatusCode.INVALID_ARGUMENT
            assert send_request(channel, method, request) is expected
            initial_mib = get_memory_mib(child, "VmHWM")
            for _ in range(20):
                assert send_request(channel, method, request) is expected
            assert get_memory_mib(child, "VmHWM") < initial_mib + 64, method


@pytest.mark.parametrize("name", ["ingest", "inference"])
def test_idle_streams_retain_nothing_and_may_all_resume_at_once(settings, large_pixels, name):
    method = METHODS[name][1]
    request, resume = encode_request(method, large_pixels), threading.Event()

    def generate_requests():
        yield request
        resume.wait()
        yield request

    with run_service(name, settings) as child, ExitStack() as stack:
        stack.callback(resume.set)
        calls = []
        for _ in range(24):
            channel = stack.enter_context(open_channel(settings.get_address(name)))
            calls.append(channel.stream_stream(method)(generate_requests(), timeout=120))
            next(calls[-1])
        resume.set()
        for call in calls:
            with suppress(grpc.RpcError):
                list(call)
            assert call.code() is grpc.StatusCode.OK or get_retry_hint_s(call)
        assert get_memory_mib(child, "VmHWM") < MAX_PEAK_MIB


@contextmanager
def run_stalling_proxy(port, stall_bytes):
    """Yield an address that forwards only `stall_bytes` per connection, and the stalled sockets."""
    listener, sockets, stalled = socket.create_server(("127.0.0.1", 0)), [], []

    def forward_bytes(source, destination):
        byte_count = 0
        with suppress(OSError):
            while byte_count < stall_bytes and (data := source.recv(1 << 16)):
                destination.sendall(data)
                byte_count += len(data)
            stalled.append(source)

    def accept_connections():
        with suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                sockets.extend(pair)
                for ends in pair, pair[::-1]:
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=forward_bytes, args=ends, daemon=True).start()

    threading.Thread(target=accept_connections, daemon=True).start()
    try:
        yield f"127.0.0.1:{listener.getsockname()[1]}", stalled
    finally:
        for connection in listener, *sockets:
            with connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def test_stalled_uploads_are_bounded_and_block_no_other_call(settings, large_pixels, pixels):
    method, stream_method, _ = METHODS["inference"]
    request, resume = encode_request(method, large_pixels), threading.Event()

    def generate_requests():
        resume.wait()
        yield encode_request(stream_method, pixels[0])

    with ExitStack() as stack:
        child = stack.enter_context(run_service("inference", settings))
        stack.callback(resume.set)
        channel = stack.enter_context(open_channel(settings.get_address("inference")))
        idle_streams = [channel.stream_stream(stream_method)(generate_requests()) for _ in range(8)]
        address, stalled = stack.enter_context(run_stalling_proxy(settings.port + 1, 22 << 20))
        uploads = []
        for _ in range(28):
            stalled_count, uploader = len(stalled), stack.enter_context(open_channel(address))
            uploads.append(uploader.unary_unary(method).future(request))
            wait_until(lambda count=stalled_count: len(stalled) > count or uploads[-1].done())
        with create_client(settings) as client:
            assert client.recognize(pixels[0], model="rlat").chips == 1
        # The first attempt may exceed the limit, which also evicts stalled uploads.
        with open_channel(settings.get_address("inference")) as uploader:
            codes = [send_request(uploader, method, request) for _ in range(2)]
        assert codes[-1] is grpc.StatusCode.INVALID_ARGUMENT  # read in full: too large for a chip
        resume.set()
        assert [len(list(stream)) for stream in idle_streams] == [1] * 8
        assert get_memory_mib(child, "VmHWM") < MAX_PEAK_MIB
