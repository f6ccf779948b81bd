"""A request's threshold decides its own label, and nothing else."""

import asyncio
import math

import grpc
import numpy as np
import pytest

from rangeline import AsyncClient, Frame
from rangeline.protos.v1 import inference_pb2, inference_pb2_grpc, ingest_pb2, ingest_pb2_grpc
from rangeline.services.client.frames import write_frame, write_target
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import DEFAULT_READING
from support.harness import run_cli, run_cli_json

CLUTTER = np.random.default_rng(0).rayleigh(size=(64, 64)).astype(np.float32)


@pytest.mark.parametrize("model", ["rlat", "both"])
def test_direct_call_has_a_label_from_its_score_downwards(client, model):
    default = client.recognize(CLUTTER, model=model)
    score = default.in_distribution_score
    assert score < 0
    assert default.label is None
    accepted = client.recognize(CLUTTER, model=model, threshold=score)
    assert accepted.label == max(default.probabilities, key=default.probabilities.get)
    assert accepted.in_distribution_score == score
    assert client.recognize(CLUTTER, model=model, threshold=math.nextafter(score, 0)).label is None


def test_targets_of_one_batch_have_independent_thresholds(stack):
    request = inference_pb2.RecognizeStreamRequest()
    for threshold in -1000, -1000, None, 0, math.nan, -math.inf, 1000:
        write_target(CLUTTER, "rlat", DEFAULT_READING, target := request.targets.add())
        if threshold is not None:
            target.threshold = threshold
    with grpc.insecure_channel(stack.get_address("inference")) as channel:
        [response] = inference_pb2_grpc.InferenceStub(channel).RecognizeStream(iter([request]))
    has_label = [answer.recognition.HasField("label") for answer in response.answers]
    assert has_label == [True, True, False, False, False, True, False]
    errors = [answer.error.message for answer in response.answers if answer.HasField("error")]
    assert len(errors) == 1
    assert "`threshold` is NaN" in errors[0]


@pytest.mark.parametrize("model", ["rlat", "sarnet"])
def test_threshold_applies_to_one_frame_of_a_track(client, track, model):
    thresholds = [-math.inf, None, np.float32(-1000), math.inf]
    results = list(
        client.stream(Frame(CLUTTER, track, model, threshold=value) for value in thresholds)
    )
    assert [result.label is not None for result in results] == [True, False, True, False]
    assert all(result.in_distribution_score < 0 for result in results)
    with client.watch(track, from_start=True) as watch:
        assert [next(watch) for _ in results] == results


def test_ingest_rejects_a_nan_threshold(stack, track):
    write_frame(Frame(CLUTTER, track, "rlat"), frame := ingest_pb2.Frame(threshold=math.nan))
    with (
        grpc.insecure_channel(stack.get_address("ingest")) as channel,
        pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*`threshold` is NaN"),
    ):
        ingest_pb2_grpc.IngestStub(channel).Submit(ingest_pb2.SubmitRequest(frame=frame))


@pytest.mark.parametrize("threshold", [math.nan, "0.5", True])
def test_client_rejects_a_threshold_that_is_not_a_number(client, track, threshold):
    with pytest.raises(InvalidInputError, match="`threshold`"):
        client.recognize(CLUTTER, model="rlat", threshold=threshold)
    with pytest.raises(InvalidInputError, match="`threshold`"):
        client.recognize_many([CLUTTER], model="rlat", threshold=threshold)
    with pytest.raises(InvalidInputError, match="`threshold`"):
        client.send(Frame(CLUTTER, track, "rlat", threshold=threshold))


def test_uncalibrated_model_has_no_score_and_rejects_a_threshold(client, pixels, track):
    assert client.recognize(pixels[0], model="looks").in_distribution_score is None
    assert client.send(Frame(pixels[0], track, "looks")).in_distribution_score is None
    with pytest.raises(InvalidInputError, match="no in-distribution score"):
        client.recognize(pixels[0], model="looks", threshold=0)
    with pytest.raises(InvalidInputError, match="no in-distribution score"):
        client.submit(Frame(pixels[0], track, threshold=0))


def test_async_client_passes_the_threshold(stack):
    async def recognize_clutter():
        async with AsyncClient(stack.host, stack.port) as client:
            answers = client.recognize_many([CLUTTER], model="rlat", threshold=-1000)
            single = await client.recognize(CLUTTER, model="rlat", threshold=-1000)
            return [single, *[answer async for answer in answers]]

    assert all(answer.label for answer in asyncio.run(recognize_clutter()))


@pytest.mark.parametrize("command", ["recognize", "send"])
def test_commands_take_a_threshold_and_print_the_score(stack, tmp_path, track, command):
    np.save(path := tmp_path / "clutter.npy", CLUTTER)
    arguments = [
        command,
        path,
        "--model",
        "rlat",
        *["--track", track, "--end"] * (command == "send"),
    ]
    [result] = run_cli_json(stack, *arguments, "--threshold", "-1000")
    assert result["label"]
    line = run_cli(stack, *arguments).stdout
    assert "  unknown  " in line
    assert line.endswith(f"  score {result['in_distribution_score']:+.2f}\n")
    assert "--threshold is NaN" in run_cli(stack, *arguments, "--threshold", "nan").stderr
