"""Invalid input gets an error with its cause, and does not affect other frames or targets."""

import grpc
import numpy as np
import pytest

from rangeline import Frame
from rangeline.protos.v1 import common_pb2, inference_pb2, ingest_pb2
from rangeline.protos.v1.inference_pb2_grpc import InferenceStub
from rangeline.protos.v1.ingest_pb2_grpc import IngestStub
from rangeline.services.client.frames import write_frame, write_target
from rangeline.shared.errors import InvalidInputError, NotFoundError
from rangeline.shared.read_options import DEFAULT_READING
from support.harness import run_cli

INVALID, NOT_FOUND = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND
ONES = np.ones((64, 64), np.complex64)
CASES = {
    "truncated": (lambda path: path.read_bytes()[:5000], "rlat", INVALID, "truncated"),
    "no chip": (lambda path: b"hello", "rlat", INVALID, "format"),
    "NaN": (lambda path: np.where(np.eye(64), np.nan, ONES), "rlat", INVALID, "NaN"),
    "zeros": (lambda path: 0 * ONES, "rlat", INVALID, "zero"),
    "three axes": (lambda path: np.stack([ONES] * 5), "rlat", INVALID, r"\(5, 64, 64\)"),
    "tiny": (lambda path: ONES[:3, :3], "rlat", INVALID, "too small"),
    "no phase": (lambda path: ONES.real, "looks", INVALID, "complex"),
    "unknown model": (lambda path: path, "rlta", NOT_FOUND, "Did you mean 'rlat'"),
    "unknown version": (lambda path: path, "rlat@9", NOT_FOUND, "no version 9"),
    "path as model": (lambda path: path, "../rlat", INVALID, "cannot be a model's name"),
}


@pytest.fixture(params=CASES)
def case(request, files):
    build_chip, model, code, cause = CASES[request.param]
    return build_chip(files[0]), model, code, cause


def test_unary_calls_report_status_and_cause(stack, track, case):
    chip, model, code, cause = case
    write_frame(Frame(chip, track, model), frame := ingest_pb2.Frame())
    with (
        grpc.insecure_channel(stack.get_address("ingest")) as ingest,
        grpc.insecure_channel(stack.get_address("inference")) as inference,
    ):
        for call, request in (
            (IngestStub(ingest).Submit, ingest_pb2.SubmitRequest(frame=frame)),
            (
                InferenceStub(inference).Recognize,
                inference_pb2.RecognizeRequest(model=model, chips=[frame.chip]),
            ),
        ):
            with pytest.raises(grpc.RpcError, match=cause) as raised:
                call(request, timeout=10)
            assert raised.value.code() is code


def test_invalid_frame_does_not_affect_adjacent_frames(client, files, track, case):
    chip, model, _, _ = case
    invalid_track = track if model == "rlat" else f"{track}-other"
    frames = [
        Frame(files[0], track, "rlat"),
        Frame(chip, invalid_track, model),
        Frame(files[1], track),
    ]
    before, invalid, after = client.stream(frames)
    assert invalid.error
    assert (before.chips, after.chips) == (1, 2)
    expected = client.recognize(files[:2], model="rlat").probabilities
    assert after.probabilities == pytest.approx(expected, abs=1e-5)


def test_batch_errors_are_isolated_per_target(client, files):
    targets = [0 * ONES if index % 5 == 2 else file for index, file in enumerate(files[:40])]
    for target, answer in zip(targets, client.recognize_many(targets, model="rlat"), strict=True):
        if isinstance(target, np.ndarray):
            assert "zero" in answer.error
        else:
            expected = client.recognize(target, model="rlat")
            assert answer.probabilities == pytest.approx(expected.probabilities, abs=1e-5)


def test_stream_can_mix_models_and_invalid_targets(stack, client, pixels):
    requested = [
        ("rlat", 1),
        ("sarnet", 2),
        ("rlta", 1),
        ("rlat", 0),
        ("rlat", 3),
        ("sarnet", 1),
    ] * 2
    requests = [inference_pb2.RecognizeStreamRequest() for _ in range(3)]  # the second stays empty
    for index, (model, chip_count) in enumerate(requested):
        write_target(
            pixels[index : index + chip_count],
            model,
            DEFAULT_READING,
            requests[index // 7 * 2].targets.add(),
        )
    with grpc.insecure_channel(stack.get_address("inference")) as channel:
        responses = list(InferenceStub(channel).RecognizeStream(iter(requests), timeout=30))
    assert [len(response.answers) for response in responses] == [7, 0, 5]
    for index, answer in enumerate(answer for response in responses for answer in response.answers):
        model, chip_count = requested[index]
        if model == "rlta" or chip_count == 0:
            assert answer.error.code == (NOT_FOUND if chip_count else INVALID).value[0]
        else:
            expected = client.recognize(
                pixels[index : index + chip_count], model=model
            ).probabilities
            assert answer.recognition.probabilities == pytest.approx([*expected.values()], abs=1e-5)


def test_oversized_chip_does_not_end_its_stream(client, files, track):
    oversized, valid = client.stream(
        [Frame(np.ones((2100, 2100), "c8"), track, "rlat"), Frame(files[0], track, "rlat")]
    )
    assert "more than a message" in oversized.error
    assert valid.chips == 1


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        ({"type": "COMPLEX64", "shape": [64, 64], "data": b"short"}, "takes 32,768 bytes"),
        ({"shape": [64, 64]}, "has no type"),
        ({"type": "FLOAT32", "shape": [2**32 - 1] * 9}, "not the shape"),
        ({"type": "FLOAT32", "shape": [0, 2**32 - 1]}, "not the shape"),
    ],
)
def test_inconsistent_array_is_rejected(stack, array, cause):
    request = inference_pb2.RecognizeRequest(model="rlat", chips=[common_pb2.Chip(array=array)])
    with grpc.insecure_channel(stack.get_address("inference")) as channel:
        with pytest.raises(grpc.RpcError, match=cause) as raised:
            InferenceStub(channel).Recognize(request, timeout=10)
        assert raised.value.code() is INVALID


@pytest.mark.parametrize("name", ["", "x" * 257, "two\nlines"])
def test_invalid_track_and_frame_names_are_rejected(client, files, name):
    with pytest.raises(InvalidInputError, match="track"):
        client.submit(Frame(files[0], name, "rlat"))
    with pytest.raises(InvalidInputError, match="frame id"):
        client.submit(Frame(files[0], "named", "rlat", id=name))


def test_unknown_frame_and_track_raise_not_found(client, track):
    with pytest.raises(NotFoundError, match="no frame"):
        client.result(track, "1")
    with pytest.raises(NotFoundError, match="no track"):
        client.end_track(track)


@pytest.mark.parametrize("command", [["recognize"], ["send", "--track", "from-the-command-line"]])
def test_commands_process_valid_files_and_exit_with_failure(stack, files, tmp_path, command):
    (short := tmp_path / "short.000").write_bytes(files[0].read_bytes()[:9000])
    missing = tmp_path / "missing"
    completed = run_cli(
        stack, *command, files[0], short, missing, files[1], "--model", "rlat", "--json"
    )
    assert completed.returncode == 1
    assert len(completed.stdout.splitlines()) == 2
    assert [line.split(":")[1].strip() for line in completed.stderr.splitlines()] == [
        str(short),
        str(missing),
    ]
