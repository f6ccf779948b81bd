"""The chip is found inside MATLAB structs and cell arrays, in both file versions."""

import h5py
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import Reading
from rangeline.shared.readers import decode_chip, load_for_upload
from support import chip_files as files

PIXELS = files.generate_speckle().astype(np.complex128)
AZIMUTHS = np.arange(1.0, 65)
for_each_version = pytest.mark.parametrize("encode", [files.build_mat, files.build_mat_7_3])


def create_cell_array(*values):
    cells = np.empty(len(values), object)
    for index, value in enumerate(values):
        cells[index] = value
    return cells


@for_each_version
@pytest.mark.parametrize(
    "variables",
    [
        {"chip": {"image": PIXELS}},
        {"scan": {"name": "first", "chip": {"angles": AZIMUTHS, "image": PIXELS}}},
        {"chips": create_cell_array("first", {"image": PIXELS})},
        {"chip": {"image": PIXELS}, "rotation": np.eye(3)},
        {"image": PIXELS, "platform": {"positions": np.ones((3, 64))}},
        {"image": PIXELS, "log": create_cell_array(*range(300))},
    ],
    ids=["struct", "nested", "cell", "small matrix", "metadata struct", "oversized cell"],
)
def test_image_is_read_instead_of_a_vector(encode, variables, tmp_path):
    content = encode(variables | {"azimuth": AZIMUTHS})
    assert_array_equal(decode_chip(content).chip.pixels, PIXELS)
    path = files.write_file(tmp_path / "chip.mat", content)
    sent_content, reading = load_for_upload(path, Reading(window=(3, 5, 20, 17)))
    assert_array_equal(decode_chip(sent_content, "", reading).chip.pixels, PIXELS[3:23, 5:22])


@for_each_version
@pytest.mark.parametrize("image_name", ["complex_img", "complex_img_unshifted"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_sample_image_is_transposed_and_labelled(encode, image_name, is_nested):
    variables = files.build_sample_variables(PIXELS)
    variables[image_name] = variables.pop("complex_img")
    file = decode_chip(encode({"data": variables} if is_nested else variables), "renamed.mat")
    assert_array_equal(file.chip.pixels, PIXELS)
    assert (file.truth.label, file.chip.spacing_m) == ("2s1_gun", files.SPACING_M)


@for_each_version
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"chip": {"i": PIXELS.real, "q": PIXELS.imag}}, r"'chip\.i', 'chip\.q'"),
        ({"chips": create_cell_array(PIXELS, PIXELS)}, r"'chips\{1\}', 'chips\{2\}'"),
        ({"chips": create_cell_array(PIXELS, *range(300))}, "'chips', whose type or size"),
    ],
)
def test_ambiguous_container_is_rejected(encode, variables, message):
    with pytest.raises(InvalidInputError, match=message):
        decode_chip(encode(variables | {"azimuth": AZIMUTHS}))


def test_struct_array_of_images_is_rejected():
    chips = np.array([(PIXELS,), (PIXELS,)], [("image", object)])
    with pytest.raises(InvalidInputError, match=r"'chips\.image', 'chips\(2\)\.image'"):
        decode_chip(files.build_mat({"chips": chips}, do_compression=True))


def test_vector_is_not_the_chip_beside_an_unread_variable():
    def add_sparse_matrix(hdf5):
        hdf5.create_group("image").attrs["MATLAB_sparse"] = 40

    def add_cycle(hdf5):
        cell = hdf5.create_dataset("image", (1, 1), h5py.ref_dtype)
        cell[0, 0] = cell.ref

    for content in (
        files.build_mat({"image": scipy.sparse.csc_array(PIXELS), "azimuth": AZIMUTHS}),
        files.build_mat_7_3({"azimuth": AZIMUTHS}, add_sparse_matrix),
        files.build_mat_7_3({"azimuth": AZIMUTHS}, add_cycle),
    ):
        with pytest.raises(InvalidInputError, match=r"'image.*whose type or size"):
            decode_chip(content)


@for_each_version
def test_only_vector_is_one_profile(encode):
    chip = decode_chip(encode({"profile": AZIMUTHS[:, None], "radar": {"band": "X"}})).chip
    assert chip.kind == "profiles"
    assert_array_equal(chip.pixels, AZIMUTHS[:, None])


@for_each_version
@pytest.mark.parametrize(
    ("row_count", "metadata"),
    [(1, np.eye(3)), (1, np.ones((1, 3))), (8, np.eye(3)), (8, np.ones((100, 3)))],
)
def test_top_level_profiles_are_read_instead_of_nested_metadata(encode, row_count, metadata):
    profiles = np.abs(PIXELS[:row_count])
    content = encode({"hrrp": profiles, "meta": {"pose": metadata}})
    assert_allclose(decode_chip(content, "", Reading(content="profiles")).chip.pixels, profiles.T)


@for_each_version
def test_vector_beside_a_nested_narrow_matrix_is_ambiguous(encode):
    with pytest.raises(InvalidInputError, match=r"'meta\.positions', 'hrrp'"):
        decode_chip(encode({"hrrp": AZIMUTHS, "meta": {"positions": np.ones((3, 100))}}))
