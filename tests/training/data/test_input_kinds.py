"""Training and evaluation through the CLI, on each kind and encoding of simulated chip."""

import json
from functools import partial

import numpy as np
import pytest
import scipy.signal

from rangeline.shared.errors import InvalidInputError
from support import chip_files as files
from support.harness import publish_with_preprocessor, run_cli_in_process


@pytest.fixture(scope="module")
def run_cli(sim_store):
    return partial(run_cli_in_process, sim_store.root.parent)


def parse_json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def evaluate_accuracy(run_cli, model, directory, *options):
    """Return the accuracy of `model` on `directory`, keyed by the number of fused chips."""
    result = run_cli("evaluate", model, "--data", directory, "--json", *options)
    return parse_json_lines(result)[0]["accuracy"]


def write_dataset(dataset, directory, encode):
    for example in dataset.examples:
        files.write_file(directory / example.label / example.path.stem, encode(example.chip))
    return directory


@pytest.mark.parametrize("model", ["rlat", "sarnet"])
def test_lossless_encodings_give_the_same_probabilities(run_cli, sim_test, tmp_path, model):
    chip = sim_test.examples[5].chip
    pixels = chip.pixels
    contents = [
        files.build_phoenix(pixels, chip.spacing_m),
        files.build_npy(pixels * 1e4),
        files.build_tiff(pixels),
        files.build_mat({"complex_img": pixels.T}),
        files.build_mat_7_3({"complex_img": pixels.T.astype(complex)}),
        files.write_sicd(tmp_path / "sicd", pixels[::-1, ::-1]).read_bytes(),
    ]
    if model == "sarnet":
        grey_16_bit = np.round(np.abs(pixels) / np.abs(pixels).max() * 65535).astype(np.uint16)
        contents += [
            files.build_npy(np.abs(pixels)),
            files.build_tiff(np.abs(pixels)),
            files.build_image(grey_16_bit),
        ]
    paths = [
        files.write_file(tmp_path / str(index), content) for index, content in enumerate(contents)
    ]
    first, *others = parse_json_lines(run_cli("recognize", *paths, "--model", model, "--json"))
    assert len(others) == len(contents) - 1
    for other in others:
        assert other["probabilities"] == pytest.approx(first["probabilities"], abs=1e-4)


@pytest.mark.parametrize("model", ["rlat", "sarnet"])
def test_resampling_preserves_accuracy(run_cli, sim_test, tmp_path, model):
    def encode_upsampled(chip):
        pixels = scipy.signal.resample(chip.pixels, 2 * len(chip.pixels))
        return files.build_phoenix(pixels, (chip.spacing_m[0] / 2, chip.spacing_m[1]))

    original_accuracy = evaluate_accuracy(run_cli, model, sim_test.root)["1"]
    resampled_accuracy = evaluate_accuracy(
        run_cli, model, write_dataset(sim_test, tmp_path, encode_upsampled)
    )["1"]
    assert resampled_accuracy > max(original_accuracy - 0.03, 0.6)


def test_rlat_trains_on_images_and_stores_their_read_options(
    run_cli, sim_store, sim_train, sim_test, tmp_path
):
    def encode_rotated_qpm(chip):
        return files.build_image(np.rot90(files.to_grey_levels(chip.pixels, "qpm")))

    write_dataset(sim_train, tmp_path / "TRAIN", encode_rotated_qpm)
    write_dataset(sim_test, tmp_path / "TEST", encode_rotated_qpm)
    options = "--scaling", "qpm", "--radar", "right", "--epochs", 20, "--json"
    trained = run_cli("train", "rlat", "--data", tmp_path, "--name", "images", *options)
    assert parse_json_lines(trained)[0]["chips"] == len(sim_train.examples)
    assert f"{len(sim_test.examples)} in test folders" in trained.stderr
    assert evaluate_accuracy(run_cli, "images", tmp_path)["16"] > 0.8
    assert evaluate_accuracy(run_cli, "images", sim_test.root)["16"] > 0.8
    publish_with_preprocessor(sim_store, "coherent", trained_on="complex", looks=4)
    with pytest.raises(InvalidInputError, match="cannot use magnitude-only"):
        evaluate_accuracy(run_cli, "coherent", tmp_path)


def test_rlat_trains_on_precomputed_profiles(run_cli, sim_train, sim_test, tmp_path):
    for dataset, split in (sim_train, "train"), (sim_test, "test"):
        for indices in dataset.group_by_vehicle():
            examples = [dataset.examples[index] for index in indices]
            profiles = [
                np.linalg.norm(example.chip.pixels[:, 40:88], axis=1) for example in examples
            ]
            path = tmp_path / split / examples[0].label / "profiles.npy"
            files.write_file(path, files.build_npy(np.array(profiles)[:, 24:104]))
    options = "--data", tmp_path, "--name", "hrrp", "--profiles", "--epochs", 40
    run_cli("train", "rlat", *options)
    assert evaluate_accuracy(run_cli, "hrrp", tmp_path)["16"] > 0.8
    [prediction] = parse_json_lines(run_cli("recognize", path, "--model", "hrrp", "--json"))
    assert max(prediction["probabilities"], key=prediction["probabilities"].get) == path.parent.name
    [model_details] = parse_json_lines(run_cli("models", "show", "hrrp", "--json"))
    assert model_details["members"][0]["front_end"]["rows"] == 80
    with pytest.raises(InvalidInputError, match="cannot use complex chips"):
        evaluate_accuracy(run_cli, "hrrp", sim_test.root)
    with pytest.raises(InvalidInputError, match="only a sequence model"):
        run_cli("train", "sarnet", *options)
