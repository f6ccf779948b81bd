"""Every chip encoding gives the same prediction over gRPC as it does locally."""

import json

import numpy as np
import pytest

from rangeline import Frame
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.models import ModelStore
from rangeline.shared.read_options import DEFAULT_READING, Reading
from support import chip_files
from support.harness import publish_with_preprocessor, run_cli_in_process


def write_encodings(pixels, directory):
    """Yield a file per encoding, with the `Reading` and the equivalent CLI flags that it needs."""
    sample = chip_files.format_sample_name()
    decibels, qpm = (chip_files.to_grey_levels(pixels, scaling) for scaling in ("decibel", "qpm"))
    contents = {
        "renamed.BIN": chip_files.build_phoenix(pixels),
        "old.mat": chip_files.build_mat(chip_files.build_sample_variables(pixels)),
        "new.mat": chip_files.build_mat_7_3(chip_files.build_sample_variables(pixels)),
        f"decibel/{sample}.png": chip_files.build_image(decibels.T),
        f"qpm/{sample}.png": chip_files.build_image(qpm.T),
        "grey.jpg": chip_files.build_image(chip_files.to_grey_levels(pixels), "jpeg", "RGB"),
        "alpha.png": chip_files.build_image(chip_files.to_grey_levels(pixels), mode="RGBA"),
        "float.tif": chip_files.build_tiff(np.abs(pixels)),
        "complex.npy": chip_files.build_npy(pixels),
    }
    for name, content in contents.items():
        yield chip_files.write_file(directory / name, content), DEFAULT_READING, []
    rotated = chip_files.write_file(
        directory / "rotated.png", chip_files.build_image(np.rot90(qpm))
    )
    yield rotated, Reading(scaling="qpm", radar="right"), ["--scaling", "qpm", "--radar", "right"]
    scene = chip_files.write_sicd(directory / "scene.nitf", np.pad(pixels[::-1, ::-1], (9, 1000)))
    window = 9, 9, *pixels.shape
    yield scene, Reading(window=window), ["--window", *window]


def test_recognize_and_send_match_the_local_command(stack, client, sim_test, tmp_path, track):
    example = sim_test.examples[5]
    for index, (file, reading, options) in enumerate(
        write_encodings(example.chip.pixels, tmp_path)
    ):
        command = "recognize", file, "--model", "sarnet", "--json", *options
        expected = json.loads(run_cli_in_process(stack.home, *command).stdout)["probabilities"]
        direct = client.recognize(file, model="sarnet", reading=reading)
        sent = client.send(Frame(file, f"{track}-{index}", "sarnet", reading=reading))
        assert direct.probabilities == pytest.approx(expected, abs=1e-5), file
        assert sent.probabilities == pytest.approx(expected, abs=1e-5), file


def test_precomputed_profiles_match_batched_and_streamed(stack, client, sim_test, track):
    publish_with_preprocessor(ModelStore(stack.models_directory), "profiles", trained_on="profiles")
    profiles = np.abs(sim_test.examples[0].chip.pixels[:, 60:66]).T
    batched = client.recognize(profiles, model="profiles", reading=Reading(content="profiles"))
    first, *_, last = client.stream(Frame(profile, track, "profiles") for profile in profiles)
    assert first.probabilities != last.probabilities
    assert last.probabilities == pytest.approx(batched.probabilities, abs=1e-5)
    with pytest.raises(InvalidInputError, match=r"reading\.content=profiles"):
        client.recognize(profiles, model="profiles")
