"""Rangeline, mosec and Triton, each serving one model under one load profile on one core."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import grpc
import msgspec
import numpy as np
import onnx
import platformdirs
import psutil
from benchmark_stack import SERVER_CORE, pin_to_core
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from loads import Server, create_stream_sender, create_unary_sender

from rangeline import Frame
from rangeline.protos.open_inference import protocol_pb2 as oip
from rangeline.protos.v1 import inference_pb2, inference_pb2_grpc
from rangeline.services.api.conversions import write_array
from rangeline.services.cli.launcher.programs import install_program
from rangeline.shared.allocator import MMAP_THRESHOLD_BYTES, TRIM_THRESHOLD_BYTES

PEERS_DIRECTORY = Path(__file__).with_name("peers")
NUMERICAL_LIBRARIES = tuple(
    f"{name}=={import_module(name).__version__}" for name in ("numpy", "onnxruntime", "scipy")
)
TRITON_PYTHON = "3.12"  # the newest for which its Python backend is built
TRACK_COUNT = 32
# The allocator settings that Rangeline's services apply.
_MALLOC = (
    f"glibc.malloc.mmap_threshold={MMAP_THRESHOLD_BYTES}"
    f":glibc.malloc.trim_threshold={TRIM_THRESHOLD_BYTES}"
)


def connect_rangeline(stack, path, model, load):
    """Return the `Server` for Rangeline's `path`: `direct`, `standard` or `durable`."""
    if path == "durable":
        return Server(
            _create_durable_sender(stack.client, model.ref, load), [*stack.processes.values()]
        )
    channel = grpc.insecure_channel(stack.settings.get_address("inference"))
    create_sender = _create_open_protocol_sender if path == "standard" else _create_direct_sender
    return Server(
        create_sender(channel, model.ref, load, stack.client), [stack.processes["inference"]]
    )


def _get_probabilities(answer):
    if answer.error:
        raise RuntimeError(answer.error)
    return [[*answer.probabilities.values()]]


def _create_durable_sender(client, model, load):
    def send_requests(requests):
        frames = (
            Frame(chips[0], f"{model}/{index % TRACK_COUNT}", model)
            for index, chips in enumerate(requests)
        )
        return map(_get_probabilities, client.stream(frames, in_flight=load.in_flight))

    return send_requests


def _create_direct_sender(channel, model, load, client):
    if load.chips_per_request == 1 and load.in_flight > 1:
        return lambda requests: map(
            _get_probabilities, client.recognize_many((chips[0] for chips in requests), model=model)
        )

    def encode_request(chips):
        request = inference_pb2.RecognizeStreamRequest()
        for chip in chips:
            write_array(chip, request.targets.add(model=model).chips.add().array)
        return request

    def decode_response(response):
        return [answer.recognition.probabilities for answer in response.answers]

    method = inference_pb2_grpc.InferenceStub(channel).RecognizeStream
    return create_stream_sender(method, encode_request, decode_response, load.in_flight)


def _encode_infer_request(model, chips):
    values = chips[..., np.newaxis].view(np.float32) if np.iscomplexobj(chips) else chips
    request = oip.ModelInferRequest(model_name=model)
    request.inputs.add(name="chip", datatype="FP32", shape=values.shape)
    request.outputs.add(name="probabilities")
    request.raw_input_contents.append(values.tobytes())
    return request.SerializeToString()


def _decode_infer_response(encoded):
    response = oip.ModelInferResponse.FromString(encoded)
    return np.frombuffer(response.raw_output_contents[0], np.float32)


def _create_open_protocol_sender(channel, model, load, client):
    method = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    return create_unary_sender(
        lambda chips: _decode_infer_response(method(_encode_infer_request(model, chips))),
        load.in_flight,
    )


def install_peers():
    """Return a venv for each peer, with the same numerical libraries as this environment."""
    triton_venv = _create_venv(
        # Not the one on PATH, which can be a version manager's shim that does not run.
        install_program(f"python{TRITON_PYTHON}", f"python={TRITON_PYTHON}"),
        ("--target", "numpy1", "numpy==1.26.*", "scipy==1.17.*"),
        ("--no-deps", "nvidia-pytriton==0.7.0"),
    )
    home = _get_site_packages(triton_venv) / "pytriton/tritonserver"
    [stub] = home.glob(f"python_backend_stubs/{TRITON_PYTHON}/*")
    shutil.copy(stub, home / "backends/python")
    return {
        configure_mosec: _create_venv(sys.executable, ("mosec==0.9.8",)),
        configure_triton: triton_venv,
    }


def _create_venv(python, *installs):
    installs = (NUMERICAL_LIBRARIES, *installs)
    checksum = zlib.crc32(repr((str(python), installs)).encode())
    venv = platformdirs.user_cache_path("rangeline") / f"peers-{checksum}"
    if not (marker_path := venv / "installed").exists():
        subprocess.run([python, "-m", "venv", venv], check=True)
        for arguments in installs:
            subprocess.run([venv / "bin/pip", "install", "-q", *arguments], cwd=venv, check=True)
        marker_path.touch()
    return venv


@contextmanager
def run_peer(configure, venvs, model, load, example, *, all_outputs):
    """Run the peer that `configure` sets up, and yield its `Server` once it answers `example`.

    Without `all_outputs`, the peer's graph computes only the logits.
    """
    [member], venv = model.manifest.members, venvs[configure]
    row_shape = [*example.shape[1:], *[2] * np.iscomplexobj(example)]
    with tempfile.TemporaryDirectory() as name, socket.create_server(("127.0.0.1", 0)) as listener:
        directory, port = Path(name), listener.getsockname()[1]
        listener.close()
        graph = onnx.load_from_string(model.read_file(member.graph_file))
        if not all_outputs:
            graph = onnx.utils.Extractor(graph).extract_model(["input"], ["logits"])
        onnx.save(graph, directory / "graph.onnx")
        (directory / "preprocessor.json").write_bytes(msgspec.json.encode(member.preprocessor))
        command, send_requests = configure(venv, directory, port, load, row_shape)
        environment = os.environ | {
            "GLIBC_TUNABLES": _MALLOC,
            "LD_LIBRARY_PATH": str((venv / "bin/python").resolve().parents[1] / "lib"),
            "PATH": f"{venv}/bin:{os.environ['PATH']}",
            "PEER_BATCH": str(load.in_flight if load.chips_per_request == 1 else 1),
            "PEER_MODEL": name,
            "PEER_SHAPE": json.dumps(row_shape),
        }
        # NumPy 1 saves Triton 110 µs per response, but NumPy 2 clips a batch's chips faster.
        if configure is configure_triton and (
            load.chips_per_request == 1 or member.preprocessor.looks
        ):
            environment["PEER_NUMPY"] = str(venv / "numpy1")
        with pin_to_core(SERVER_CORE), (directory / "log").open("w") as log:
            child = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            deadline_s = time.monotonic() + 60
            while not _is_responding(send_requests, example):
                if child.poll() is not None or time.monotonic() > deadline_s:
                    raise RuntimeError((directory / "log").read_text())
                time.sleep(0.2)
            parent = psutil.Process(child.pid)
            yield Server(send_requests, [parent, *parent.children(recursive=True)])
        except (grpc.RpcError, OSError) as error:
            error.add_note((directory / "log").read_text()[-4000:])
            raise
        finally:
            child.terminate()
            child.wait()


def _is_responding(send_requests, example):
    with suppress(OSError, grpc.RpcError):
        return list(send_requests(iter([example])))


def _get_site_packages(venv):
    return next(venv.glob("lib/python*/site-packages"))


def configure_mosec(venv, directory, port, load, row_shape):
    """Return mosec's command line and the function that sends requests to it."""
    thread_state = threading.local()

    def post_chips(chips):
        if not hasattr(thread_state, "connection"):
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.connect()
            thread_state.connection = connection
        thread_state.connection.request("POST", "/inference", chips.tobytes())
        response = thread_state.connection.getresponse()
        if (body := response.read()) and response.status != 200:
            raise OSError(body)
        return np.frombuffer(body, np.float32)

    options = ["--address", "127.0.0.1", "--port", str(port), "--log-level", "error"]
    options += ["--path", directory / "sockets", "--timeout", "10000"]
    command = [venv / "bin/python", PEERS_DIRECTORY / "mosec_server.py", *options]
    return command, create_unary_sender(post_chips, load.in_flight)


def configure_triton(venv, directory, port, load, row_shape):
    """Write Triton's model repository. Return its command line and request sender."""
    home = _get_site_packages(venv) / "pytriton/tritonserver"
    model = directory / "repository/peer"
    (model / "1").mkdir(parents=True)
    shutil.copy(PEERS_DIRECTORY / "triton_model.py", model / "1/model.py")
    shutil.copy(PEERS_DIRECTORY / "pipeline.py", model / "1")
    (model / "config.pbtxt").write_text(
        f'backend: "python" max_batch_size: 32 {"dynamic_batching {}" * (load.in_flight > 1)}\n'
        f'input {{ name: "chip" data_type: TYPE_FP32 dims: {row_shape} }}\n'
        'output { name: "probabilities" data_type: TYPE_FP32 dims: -1 }\n'
        "instance_group { kind: KIND_CPU }\n"
    )
    options = f"--grpc-address=127.0.0.1 --grpc-port={port} --allow-http=0 --allow-metrics=0"
    command = [home / "bin/tritonserver", *options.split(), f"--model-repository={model.parent}"]
    command.append(f"--backend-directory={home}/backends")
    # With more requests in flight than this pool's default of 8, Triton 2.51 corrupts its heap.
    command.append("--grpc-infer-allocation-pool-size=256")
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.max_reconnect_backoff_ms", 200)])
    method = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")

    def decode_response(encoded):
        # Triton's streamed response is an error's text in field 1, or the response in field 2.
        fields = {f.field_number: f.data for f in UnknownFieldSet(Empty.FromString(encoded))}
        if fields.get(1):
            raise OSError(fields[1])
        return _decode_infer_response(fields[2])

    encode_request = lambda chips: _encode_infer_request("peer", chips)  # noqa: E731
    return command, create_stream_sender(method, encode_request, decode_response, load.in_flight)
