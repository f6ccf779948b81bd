"""Arrays of precomputed profiles: their axes, and label columns beside the range cells."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import DEFAULT_READING, Reading
from rangeline.shared.readers import convert_array_to_chip, decode_chip
from support import chip_files as files

PROFILES = np.abs(files.generate_speckle((36, 128)))
INTEGER_PROFILES = np.round(PROFILES * 100).astype(np.int16)
LABELS = np.arange(36) // 12
ONE_HOT = np.eye(3, dtype=np.int16)[LABELS]
AS_PROFILES = Reading(content="profiles")


@pytest.mark.parametrize("reading", [DEFAULT_READING, AS_PROFILES])
def test_column_vector_is_one_profile(reading):
    column = PROFILES[0][:, None]
    for chip in (
        convert_array_to_chip(column, reading),
        decode_chip(files.build_npy(column), "", reading).chip,
    ):
        assert chip.kind == "profiles"
        assert_array_equal(chip.pixels, column)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ([ONE_HOT, PROFILES], "first 3 columns"),
        ([PROFILES, ONE_HOT], "last 3 columns"),
        ([ONE_HOT[:1], PROFILES[:1]], "first 3 columns"),
        ([ONE_HOT, INTEGER_PROFILES], "first 3 columns"),
        ([ONE_HOT, files.generate_speckle((36, 128))], "first 3 columns"),
        ([PROFILES, LABELS], "last column"),
        ([LABELS[-12:], PROFILES[-12:]], "first column"),
        ([LABELS, np.arange(36), PROFILES.round(1)], "first 2 columns"),
    ],
)
def test_label_columns_are_rejected(columns, message):
    table = np.column_stack(columns)
    with pytest.raises(InvalidInputError, match=f"{message} holds? class labels"):
        decode_chip(files.build_mat({"table": table}), "", AS_PROFILES)
    with pytest.raises(InvalidInputError, match=message):
        convert_array_to_chip(table, AS_PROFILES)


def test_window_excludes_label_columns():
    content = files.build_mat({"table": np.hstack([ONE_HOT, PROFILES])})
    reading = Reading(content="profiles", window=(0, 3, 36, 128))
    assert_array_equal(decode_chip(content, "", reading).chip.pixels, PROFILES.T)


@pytest.mark.parametrize("row_count", [1, 2, 8, 36])
def test_integer_samples_and_padding_are_not_labels(row_count):
    for seed in range(20):
        profiles = np.abs(files.generate_speckle((36, 128), seed))[:row_count]
        for table in (
            np.pad(profiles, [(0, 0), (5, 5)]),
            profiles.round(1),
            np.pad(profiles.round(1), [(0, 0), (5, 5)]),
            profiles.round(2),
            np.round(profiles * 2) / 2,
            profiles.round().astype(np.uint8),
            profiles * 1e6,
            np.pad(profiles, [(0, 0), (5, 5)], constant_values=1),
            np.pad(profiles + 2, [(0, 0), (5, 5)], constant_values=2),
            np.array([np.roll(row, -row.argmax()) / row.max() for row in profiles]),
        ):
            assert_allclose(convert_array_to_chip(table, AS_PROFILES).pixels, table.T)


@pytest.mark.parametrize(
    "options", [{"delimiter": ","}, {"delimiter": " "}, {"header": "a;b", "comments": ""}]
)
def test_text_table_is_reported_as_unsupported(options):
    np.savetxt(file := io.BytesIO(), np.column_stack([PROFILES, LABELS]), **options)
    with pytest.raises(InvalidInputError, match=r"^is a text table, such as CSV"):
        decode_chip(file.getvalue(), "table.csv", AS_PROFILES)
