"""Inference's readiness, logs and queue consumption when models or the provider cannot load."""

import json
import shutil
import sys
from contextlib import contextmanager

import msgspec
import pytest

from rangeline import Frame
from rangeline.services.cli.launcher.status import is_serving
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.services.streams.keys import QUEUE
from rangeline.shared.errors import ConflictError, RangelineError, UnavailableError
from rangeline.shared.models import ModelStore
from support.harness import create_client, read_metric, run_process, run_service, wait_until

# The CPU build accepts this provider's name but creates sessions without it, which is also what
# the GPU build does on a host without CUDA.
UNLOADABLE_CUDA_SETUP = """
import onnxruntime
onnxruntime.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
onnxruntime.preload_dlls = lambda: print("Failed to load libcudart")
"""
# Simulates a lost device: every run fails while the file `device-lost` exists.
FAILING_DEVICE_SETUP = """
import os, onnxruntime
run_session = onnxruntime.InferenceSession.run
def run_or_fail(*arguments):
    if os.path.exists("device-lost"):
        raise RuntimeError("device lost")
    return run_session(*arguments)
onnxruntime.InferenceSession.run = run_or_fail
"""


@contextmanager
def start_inference(settings, log_path, setup_code=""):
    """Run inference until its first readiness check has finished, whatever the result."""
    code = f"{setup_code}\nfrom rangeline.services.cli.main import main\nmain()"
    command = [sys.executable, "-c", code, "serve", "inference"]
    with (
        log_path.open("w") as log_file,
        run_process(command, settings, stderr=log_file, cwd=log_path.parent) as child,
    ):
        wait_until(lambda: is_serving("inference", settings) or get_reasons(log_path, "not ready"))
        yield
        assert child.poll() is None


def get_reasons(log_path, message):
    lines = log_path.read_text().split("\n")[:-1]
    records = [json.loads(line) for line in lines if line.startswith("{")]
    return [record["reason"] for record in records if record["message"] == message]


def wait_for_reason(log_path, message, text):
    wait_until(lambda: any(text in reason for reason in get_reasons(log_path, message)))


def get_delivery_count(settings, ref):
    [group] = connect_redis(settings).xinfo_groups(QUEUE + ref)
    return group["entries-read"] or 0


def truncate_graph(model):
    """Truncate the graph file, and return its original content."""
    [path] = model.graph_paths
    content = path.read_bytes()
    path.write_bytes(content[:1000])
    return content


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "inference.log"


@pytest.fixture
def store(settings):
    """A store whose only model is `rlat`."""
    for path in settings.models_directory.iterdir():
        if path.name != "rlat":
            shutil.rmtree(path)
    return ModelStore(settings.models_directory)


def test_only_model_truncated_is_not_ready_until_restored(settings, store, pixels, log_path):
    model = store.open_model("rlat")
    graph_bytes = truncate_graph(model)
    with run_service("ingest", settings), create_client(settings) as client:
        client.submit(Frame(pixels[0], "t", "rlat", "queued"))
        with start_inference(settings, log_path):
            wait_for_reason(log_path, "not ready", "rlat@1 is damaged")
            assert [summary.name for summary in client.models.list()] == ["rlat"]
            with pytest.raises(ConflictError, match="rlat@1 is damaged"):
                client.recognize(pixels[0], model="rlat")
            assert not is_serving("inference", settings)
            assert read_metric(settings, "inference", "model_loaded") == 0

            model.graph_paths[0].write_bytes(graph_bytes)
            wait_until(lambda: is_serving("inference", settings))
            assert client.result("t", "queued").error is None
            assert read_metric(settings, "inference", "model_loaded", model="rlat") == 1


def test_readiness_follows_the_store(settings, store, pixels, log_path):
    model = store.open_model("rlat")
    files = {file: model.read_file(file) for file in model.manifest.sha256}
    shutil.rmtree(store.root)
    with start_inference(settings, log_path), create_client(settings) as client:
        wait_until(lambda: is_serving("inference", settings))

        store.publish_model(
            "m", msgspec.structs.replace(model.manifest, classes=model.manifest.classes[:2]), files
        )
        wait_for_reason(log_path, "not ready", "4 logits for 2 classes")
        store.publish_model("m", model.manifest, files)
        client.models.promote("m")
        wait_until(lambda: is_serving("inference", settings))
        assert client.recognize(pixels[0], model="m").version == 2

        (store.root / "m/live").write_text("")
        wait_for_reason(log_path, "not ready", "m has no live version")
        store.remove_model("m")
        wait_until(lambda: is_serving("inference", settings))


def test_damaged_models_do_not_affect_healthy_ones(settings, pixels, log_path):
    truncate_graph(ModelStore(settings.models_directory).open_model("sarnet"))
    (settings.models_directory / "aborted/1").mkdir(parents=True)
    with run_service("ingest", settings), start_inference(settings, log_path):
        wait_for_reason(log_path, "model cannot load", "sarnet@1 is damaged")
        wait_until(lambda: is_serving("inference", settings))
        with create_client(settings) as client:
            for _ in range(3):
                with pytest.raises(RangelineError, match="sarnet@1 is damaged"):
                    client.send(Frame(pixels[0], "damaged", "sarnet"))
                assert client.send(Frame(pixels[0], "healthy", "rlat")).error is None
        assert is_serving("inference", settings)
        assert read_metric(settings, "inference", "model_loaded", model="sarnet") == 0
    reasons = get_reasons(log_path, "model cannot load")
    assert [reason.split()[1] for reason in reasons] == ["aborted@1", "sarnet@1"]


def test_replica_with_unloadable_provider_leaves_frames_queued(settings, store, pixels, log_path):
    cuda_settings = msgspec.structs.replace(settings, provider="CUDAExecutionProvider")
    with run_service("ingest", settings), create_client(settings) as client:
        client.submit(Frame(pixels[0], "t", "rlat", "queued"))
        with start_inference(cuda_settings, log_path, UNLOADABLE_CUDA_SETUP):
            wait_for_reason(log_path, "not ready", "CUDAExecutionProvider did not start")
            wait_for_reason(log_path, "model cannot load", "CUDAExecutionProvider did not start")
            assert client.models.promote("rlat").live
            with (
                create_client(settings, timeout_s=1) as short_timeout_client,
                pytest.raises(UnavailableError),
            ):
                short_timeout_client.recognize(pixels[0], model="rlat")
            assert read_metric(settings, "inference", "model_loaded") == 0
        assert get_reasons(log_path, "CUDA libraries did not load") == ["Failed to load libcudart"]
        assert get_delivery_count(settings, "rlat@1") == 0
        with run_service("inference", settings):
            assert client.result("t", "queued").error is None


def test_replica_leaves_frames_of_a_newer_manifest_format_queued(settings, pixels, log_path):
    manifest_path = settings.models_directory / "rlat/1/manifest.json"
    manifest_text = manifest_path.read_text()
    with run_service("ingest", settings), create_client(settings) as client:
        client.submit(Frame(pixels[0], "t", "rlat", "queued"))
        manifest_path.write_text('{"format": 999}')
        with start_inference(settings, log_path):
            wait_for_reason(log_path, "model cannot load", "newer Rangeline")
            assert client.send(Frame(pixels[0], "other", "sarnet")).error is None
            assert get_delivery_count(settings, "rlat@1") == 0
            manifest_path.write_text(manifest_text)
            assert client.result("t", "queued").error is None


def test_session_failure_makes_the_replica_unready(settings, store, pixels, log_path):
    with (
        run_service("ingest", settings),
        start_inference(settings, log_path, FAILING_DEVICE_SETUP),
        create_client(settings) as client,
    ):
        assert client.send(Frame(pixels[0], "t", "rlat")).chips == 1
        (failure_path := log_path.with_name("device-lost")).touch()
        client.submit(Frame(pixels[1], "t", "rlat", "queued"))
        wait_for_reason(log_path, "not ready", "device lost")
        assert read_metric(settings, "inference", "model_loaded") == 0
        failure_path.unlink()
        store.open_model("rlat").graph_paths[0].touch()  # skips the delay before the next load
        result = client.result("t", "queued")
        assert (result.error, result.chips) == (None, 2)
