"""All recognition paths give the same probabilities, which depend only on the pixels."""

import numpy as np
import pytest

from rangeline import Frame
from rangeline.shared.chips import GroundTruth
from rangeline.shared.models import ModelStore
from rangeline.shared.readers import encode_phoenix, read_chip
from rangeline.training.evaluation.evaluate import evaluate_model
from support.harness import run_cli_json

MODELS = ["rlat", "looks", "sarnet", "both"]


@pytest.mark.parametrize("model", MODELS)
def test_send_recognize_and_evaluate_agree(stack, client, sim_test, files, track, model):
    vehicle_files = files[: len(sim_test.group_by_vehicle()[0])]
    chips = (vehicle_files * 2)[:32]
    stream_results = run_cli_json(stack, "send", *chips, "--track", track, "--model", model)
    evaluation = evaluate_model(
        ModelStore(stack.models_directory).open_model(model), sim_test, "stream"
    )

    assert [line["chips"] for line in stream_results] == list(range(1, 33))
    assert [line["file"] for line in stream_results] == list(map(str, chips))
    for length, results in evaluation.results.items():
        expected = results[0].recognition
        direct = client.recognize(chips[:length], model=model)
        assert stream_results[length - 1]["probabilities"] == pytest.approx(
            expected.probabilities, abs=1e-5
        )
        assert direct.probabilities == pytest.approx(expected.probabilities, abs=1e-5)
        assert stream_results[length - 1]["label"] == direct.label == expected.label
        expected_score = pytest.approx(expected.in_distribution_score, abs=1e-3)
        assert stream_results[length - 1]["in_distribution_score"] == expected_score
        assert direct.in_distribution_score == expected_score
    [offline] = run_cli_json(stack, "recognize", chips[0], "--model", model)
    assert offline["probabilities"] == pytest.approx(stream_results[0]["probabilities"], abs=1e-5)
    assert stream_results[0]["probabilities"] != pytest.approx(
        stream_results[1]["probabilities"], abs=1e-5
    )


@pytest.mark.parametrize("model", MODELS)
def test_track_longer_than_its_history_agrees_with_direct_calls(client, files, track, model):
    chips = files[:75]  # of several vehicles, so that every chip changes the result
    streamed = client.stream(Frame(chip, track, model) for chip in chips)
    direct = client.recognize_many((chips[:length] for length in range(1, 76)), model=model)
    for result, prediction in zip(streamed, direct, strict=True):
        assert result.chips == prediction.chips > 0
        assert result.probabilities == pytest.approx(prediction.probabilities, abs=1e-5)


@pytest.mark.parametrize("model", MODELS)
def test_prediction_is_invariant_to_header_file_name_and_gain(
    client, files, tmp_path, track, model
):
    chip = read_chip(files[0]).chip
    mislabelled_path = tmp_path / "t72_azimuth_270.015"
    mislabelled_path.write_bytes(
        encode_phoenix(chip, GroundTruth(label="t72_tank", azimuth_deg=270.0))
    )
    variants = [mislabelled_path, files[0].read_bytes(), chip.pixels.astype(">c16")]
    variants += [chip.pixels * np.float32(gain) for gain in (1e-20, 0.3, 1e20)]

    expected = pytest.approx(client.recognize(files[0], model=model).probabilities, abs=1e-4)
    for number, variant in enumerate(variants):
        assert client.recognize(variant, model=model).probabilities == expected
        assert client.send(Frame(variant, f"{track}-{number}", model)).probabilities == expected
