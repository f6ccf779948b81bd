"""Distinct class directories are never merged silently."""

import os

import pytest

from rangeline.shared.errors import InvalidInputError
from rangeline.training.data import load_dataset
from rangeline.training.selection import Selection
from support import chip_files as files

PIXELS = files.generate_speckle((20, 20))


def create_class_directories(root, *names):
    for name in names:
        files.write_file(root / name / "chip.npy", files.build_npy(PIXELS))


@pytest.mark.parametrize(
    "names",
    [
        ("a", "A"),
        ("type-b", "type_b"),
        ("C", "C#"),
        ("Maße", "Masse"),
        ("Löwe", "Lo\u0308we"),
        ("M1_gun", "M1_tank"),
    ],
)
def test_colliding_sibling_directories_are_rejected(tmp_path, names):
    create_class_directories(tmp_path / "train", *names, "other")
    with pytest.raises(InvalidInputError, match="would be merged") as raised:
        load_dataset(tmp_path)
    assert all(str(tmp_path / "train" / name) in str(raised.value) for name in names)
    assert load_dataset(tmp_path, selection=Selection(classes=("other",))).classes == ("other",)


def test_undecodable_directory_names_are_rejected(tmp_path):
    encoded_names = [name.encode("gbk") for name in ("货船", "油轮", "渔船")]
    create_class_directories(tmp_path, *map(os.fsdecode, encoded_names))
    with pytest.raises(InvalidInputError, match="not valid UTF-8") as raised:
        load_dataset(tmp_path)
    assert all(
        name.decode(errors="backslashreplace") in str(raised.value) for name in encoded_names
    )


def test_symbols_distinguish_classes(tmp_path):
    names = "T72", "T72+", "ship <50m", "ship >50m", "1+2", "1-2", "x🚗", "x🚢"
    create_class_directories(tmp_path, *names)
    assert load_dataset(tmp_path).classes == tuple(sorted(names))


def test_documented_spellings_are_one_class(tmp_path):
    create_class_directories(tmp_path / "train", "BTR_60", "btr60_transport")
    create_class_directories(tmp_path / "train", "Fuel_Truck(SN_1)", "Fuel_Truck(SN_2)")
    create_class_directories(tmp_path / "test", "BTR60", "fuel-truck")
    classes = load_dataset(tmp_path).classes
    assert classes == ("BTR_60", "Fuel_Truck")
    assert load_dataset(tmp_path, purpose="test").get_class_indices(classes) == [0, 1]


def test_header_labels_are_not_merged(tmp_path):
    labels = "Б", "В"  # noqa: RUF001
    for index, label in enumerate(labels):
        files.write_file(tmp_path / f"chip.00{index}", files.build_phoenix(PIXELS, label=label))
    assert load_dataset(tmp_path).classes == labels
    files.write_file(tmp_path / "chip.002", files.build_phoenix(PIXELS, label=labels[0].lower()))
    with pytest.raises(InvalidInputError, match=r"chip\.000, .*chip\.002 would be merged"):
        load_dataset(tmp_path)
