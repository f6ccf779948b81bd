import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import Reading
from rangeline.training.data import load_dataset, normalize_class_name, scan_directory
from rangeline.training.selection import Selection
from support import chip_files as files

PIXELS = files.generate_speckle((20, 20))
JPEG = files.build_image(files.to_grey_levels(PIXELS), "jpeg")


def write_jpegs(root, *paths):
    for path in paths:
        files.write_file(root / path, JPEG)


def write_phoenix(root, path, label, serial=None, depression_deg=None):
    content = files.build_phoenix(PIXELS, label=label, serial=serial, depression_deg=depression_deg)
    return files.write_file(root / path, content)


def count_labels(root, *reading, **options):
    return Counter(example.label for example in load_dataset(root, *reading, **options).examples)


@pytest.fixture
def disc_root(tmp_path):
    """A directory tree in the layout of AFRL's MSTAR discs, with previews and unrelated files."""
    for split, depression_deg in ("TRAIN", 17), ("TEST", 15):
        for directory, label in (
            ("T72/SN_132", "t72_tank"),
            ("T72/SN_S7", "t72_tank"),
            ("BMP2/SN_C21", "bmp2_tank"),
        ):
            chip_stem = f"TARGETS/{split}/{depression_deg}_DEG/{directory}/HB0{depression_deg}00"
            write_phoenix(
                tmp_path, f"{chip_stem}.015", label, directory.split("_")[1].lower(), depression_deg
            )
            write_jpegs(tmp_path, f"{chip_stem}.JPG")
        mixed_directory = f"MSTAR_PUBLIC_MIXED_TARGETS_CD1/{depression_deg}_DEG/COL2/SCENE1"
        write_phoenix(
            tmp_path,
            f"{mixed_directory}/BTR_60/HB14931.003",
            "btr60_transport",
            "k10yt7532",
            depression_deg,
        )
        write_phoenix(
            tmp_path, f"{mixed_directory}/A64/HB14931.024", "t72_tank", "A64", depression_deg
        )
    for file_name in "Thumbs.db", ".DS_Store", "._HB01700.015", "README", "INDEX.HTM":
        files.write_file(tmp_path / "TARGETS/TRAIN/17_DEG/T72/SN_132" / file_name, b"\0\5stray")
    write_jpegs(tmp_path, "HTML/logo.jpg", "__MACOSX/T72/x.jpg")
    return tmp_path


@pytest.mark.parametrize(
    "spellings",
    [
        ["BTR_60", "btr60", "btr60_transport", "BTR-60"],
        ["BTR70(SN_C71)", "BTR70", "btr70_transport", "BTR70_SN_C71", "BTR70 (sn c71)"],
        ["ZSU_23_4", "ZSU234", "zsu23-4_gun", "zsu23"],
        ["SLICY", "slicey"],
        ["Bv-206_1", "bv206.1"],
        ["Löwe", "Lo\u0308we"],  # NFD, as in macOS file names
    ],
)
def test_spellings_of_one_class_have_the_same_key(spellings):
    assert len(set(map(normalize_class_name, spellings))) == 1


def test_different_classes_have_distinct_keys():
    names = ["T62", "T72", "fire", "fire_truck", "fire_tank", "танк", "坦克", "+", "-", "m1", "m2"]
    names += ["ship_1_1", "ship_11", "1.5t", "15t", "कार", "कर"]
    assert len(set(map(normalize_class_name, names))) == len(names)


def test_class_may_be_a_symlink_into_a_hidden_directory(tmp_path):
    write_jpegs(tmp_path, "T72/1.jpg", "D7/1.jpg", ".store/BMP2/1.jpg")
    (tmp_path / "BMP2").symlink_to(".store/BMP2")
    assert count_labels(tmp_path) == {"BMP2": 1, "D7": 1, "T72": 1}


def test_unreadable_system_directories_are_skipped(tmp_path, monkeypatch):
    unreadable_names = "lost+found", "System Volume Information", ".Trash-1000"
    write_jpegs(tmp_path, "T72/1.jpg", "D7/1.jpg", *(f"{name}/1.jpg" for name in unreadable_names))

    def scan_unprivileged(directory, scandir=os.scandir):  # root may read anything
        if Path(directory).name in unreadable_names:
            raise PermissionError(13, "Permission denied", directory)
        return scandir(directory)

    monkeypatch.setattr(os, "scandir", scan_unprivileged)
    assert count_labels(tmp_path) == {"D7": 1, "T72": 1}


def test_splits_that_link_into_a_common_directory_stay_separate(tmp_path):
    for split in "train", "test":
        (tmp_path / split).mkdir()
        for label in "D7", "T72":
            write_jpegs(tmp_path, f"pool/{label}/{split}_pass/{split}.jpg")
            (tmp_path / split / label).symlink_to(f"../pool/{label}/{split}_pass")
    (tmp_path / "train/loop").symlink_to(tmp_path)
    assert [example.path.name for example in load_dataset(tmp_path).examples] == ["train.jpg"] * 2
    assert len(scan_directory(tmp_path, id).entries) == 4


def test_training_excludes_the_test_split(disc_root):
    dataset = load_dataset(disc_root)
    assert [example.path.name for example in dataset.examples] == ["HB01700.015"] * 3
    assert dataset.skipped == {
        "stray": 7,
        "in test folders": 6,
        "outside train": 4,
        "repeating a chip": 3,
    }
    test_dataset = load_dataset(disc_root, purpose="test")
    assert {example.truth.depression_deg for example in test_dataset.examples} == {15}
    assert count_labels(disc_root / "TARGETS/TEST") == {"T72": 2, "BMP2": 1}


def test_test_directory_next_to_the_classes_is_excluded(tmp_path):
    write_jpegs(tmp_path, "a/1.jpg", "b/1.jpg", "Test_Data/a/2.jpg")
    assert count_labels(tmp_path) == {"a": 1, "b": 1}


def test_image_above_the_class_directories_is_skipped(disc_root):
    write_jpegs(disc_root, "MSTAR_PUBLIC_MIXED_TARGETS_CD1/LOGO.JPG")
    dataset = load_dataset(disc_root, selection=Selection(depressions_deg=(17,)))
    assert (len(dataset.examples), dataset.skipped["in no class folder"]) == (5, 1)


def test_selection_filters_chips_and_rejects_unmatched_values(disc_root):
    def count_selected(**fields):
        return count_labels(disc_root, selection=Selection(depressions_deg=(17,), **fields))

    assert count_selected() == {"T72": 3, "BMP2": 1, "BTR_60": 1}
    assert count_selected(serials=("SN_S7", "a64", "C21")) == {"T72": 2, "BMP2": 1}
    assert count_selected(classes=("btr60", "bmp-2")) == {"BMP2": 1, "BTR_60": 1}
    with pytest.raises(InvalidInputError, match=r"no chip of serial 123\. Choose from 132"):
        count_selected(serials=("132", "123"))
    with pytest.raises(InvalidInputError, match="whole selection"):
        count_selected(serials=("132",), classes=("BMP2",))


def test_directories_provide_class_serial_and_depression(tmp_path):
    write_jpegs(
        tmp_path,
        "download/17_DEG/BTR70(SN_C71)/1.jpg",
        "download/17_DEG/T72/SN_132/1.jpg",
        "download/17_DEG/more/of/it/t-72/1.jpg",
        "download/17_DEG/COL1/SCENE1/lorry/1.jpg",
        "download/30_DEG/lorry/extra/1.jpg",
        "confusion.jpg",
    )
    dataset = load_dataset(tmp_path)
    assert [
        (example.label, example.truth.serial, example.truth.depression_deg)
        for example in dataset.examples
    ] == [
        ("BTR70", "c71", 17),
        ("lorry", None, 17),
        ("T72", "132", 17),
        ("T72", None, 17),
        ("lorry", None, 30),
    ]
    assert dataset.get_class_indices(["Lorry", "t72_tank", "BTR_70"]) == [2, 0, 1, 1, 0]
    with pytest.raises(InvalidInputError, match="'lorry' that the model does not know"):
        dataset.get_class_indices(["T72", "BTR70"])
    assert count_labels(tmp_path / "download/17_DEG/T72/SN_132") == {"T72": 1}


def test_ambiguous_class_level_is_rejected(tmp_path):
    write_jpegs(tmp_path, "x/a/1.jpg", "x/b/1.jpg", "c/1.jpg")
    with pytest.raises(InvalidInputError, match=r"`selection\.classes`"):
        load_dataset(tmp_path)
    assert count_labels(tmp_path, selection=Selection(classes=("x", "c"))) == {"x": 2, "c": 1}
    assert count_labels(tmp_path, expected_classes="abc") == {"a": 1, "b": 1, "c": 1}


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["", "", ""], {"T72": 2, "BMP2": 1}),
        (["monday", "tuesday", "tuesday"], {"T72": 2, "BMP2": 1}),
        (["heavy", "heavy", "light"], {"heavy": 2, "light": 1}),
        (["t_72", "", "x/Bmp2"], {"t_72": 2, "Bmp2": 1}),
    ],
)
def test_precedence_of_header_labels_and_directories(tmp_path, directories, expected):
    labels = "t72_tank", "t72_tank", "bmp2_tank"
    for name, directory, label in zip(["a.raw", "b", "c.txt"], directories, labels, strict=True):
        write_phoenix(tmp_path / directory, name, label)
    assert count_labels(tmp_path) == expected
    assert count_labels(tmp_path, expected_classes=list(expected)) == expected


def test_class_directory_overrides_an_unknown_header_label(tmp_path):
    write_phoenix(tmp_path, "T72/1", "unknown")
    write_phoenix(tmp_path, "BMP2/1", "unknown")
    assert count_labels(tmp_path) == {"T72": 1, "BMP2": 1}


def test_sample_tree_yields_each_chip_once(tmp_path):
    pixels = files.generate_speckle((64, 64))
    for label in ("m1", "zsu23"):
        for origin in ("real", "synth"):
            relative_stem = f"{origin}/{label}/{files.format_sample_name(label, origin)}"
            variables = files.build_sample_variables(
                pixels, {"m1": "m1_tank"}.get(label, "zsu23-4_gun")
            )
            files.write_file(
                tmp_path / f"mat_files/{relative_stem}.mat", files.build_mat(variables)
            )
            for scaling in ("decibel", "qpm"):
                content = files.build_image(files.to_grey_levels(pixels.T, scaling))
                files.write_file(tmp_path / f"png_images/{scaling}/{relative_stem}.png", content)

    dataset = load_dataset(tmp_path, selection=Selection(origin="synthetic", depressions_deg=(15,)))
    assert [(example.label, example.chip.kind) for example in dataset.examples] == [
        ("m1", "complex"),
        ("zsu23", "complex"),
    ]
    assert dataset.synthetic
    for explicit_scaling, scaling in (None, "qpm"), ("decibel", "decibel"):
        dataset = load_dataset(tmp_path / "png_images", Reading(scaling=explicit_scaling))
        assert [example.path.parts[-4] for example in dataset.examples] == [scaling] * 4
        assert (dataset.reading.scaling, len(dataset.group_by_vehicle())) == (scaling, 4)


def test_profile_file_yields_one_example_per_profile(tmp_path):
    profiles = np.random.default_rng(0).random((1500, 32), np.float32)
    files.write_file(tmp_path / "a/all.npy", files.build_npy(profiles))
    files.write_file(tmp_path / "b/one.npy", files.build_npy(profiles[0]))
    dataset = load_dataset(tmp_path, Reading(content="profiles"))
    first, second = (
        [dataset.examples[index].chip.pixels for index in indices]
        for indices in dataset.group_by_vehicle()
    )
    assert_array_equal(np.hstack(first), profiles.T)
    assert (len(second), dataset.reading.content) == (1, "profiles")


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("T72/HB1.015", files.build_phoenix(PIXELS)[:-9], "HB1.015: is truncated"),
        ("T72/HB1.015", bytes(999), "HB1.015: is damaged"),
        ("T72/2.jpg", b"", "2.jpg: is empty"),
        ("D7/SN_1/Thumbs.db", b"stray", "D7 holds no chips"),
        (
            "T72/HB1.000",
            files.build_phoenix(PIXELS, label="bmp2_tank"),
            "HB1.000 has the label bmp2_tank",
        ),
        ("loose.npy", files.build_npy(PIXELS), "loose.npy has no class label"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_or_directory_is_named_in_the_error(tmp_path, path, content, message):
    write_jpegs(tmp_path, "T72/1.jpg", "BMP2/1.jpg")
    files.write_file(tmp_path / path, content)
    with pytest.raises(InvalidInputError, match=message):
        load_dataset(tmp_path)


def test_symlinked_directories_are_visited_once(tmp_path):
    write_jpegs(tmp_path, "elsewhere/1.jpg", "data/a/1.jpg")
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/loop").symlink_to(tmp_path / "data")
    assert count_labels(tmp_path / "data") == {"a": 1, "b": 1}


@pytest.mark.parametrize("name", ["tools", "Docs", "html"])
@pytest.mark.parametrize("content", [JPEG, files.build_npy(PIXELS)], ids=["jpeg", "npy"])
def test_class_with_a_documentation_name_is_not_skipped_silently(tmp_path, name, content):
    write_jpegs(tmp_path, "train/cars/1.jpg", "train/ships/1.jpg")
    files.write_file(tmp_path / "train" / name / "SN_1/chip", content)
    message = f"train/{name} is named like a documentation directory"
    with pytest.raises(InvalidInputError, match=message):
        load_dataset(tmp_path)
    errors = []
    assert len(scan_directory(tmp_path, id, on_error=errors.append).entries) == 2
    assert [message in str(error) for error in errors] == [True]

    classes = "cars", "ships", name
    assert count_labels(tmp_path, selection=Selection(classes=classes)) == Counter(classes)
    assert count_labels(tmp_path, expected_classes=classes) == Counter(classes)
    assert count_labels(tmp_path, selection=Selection(classes=classes[:2])) == Counter(classes[:2])


def test_documents_next_to_class_directories_are_skipped(tmp_path):
    colour_figure = files.build_image(np.full((20, 20, 3), (255, 0, 0), np.uint8))
    write_jpegs(tmp_path, "images/cars/1.jpg", "images/ships/1.jpg", "phoenix/docs/grey_logo.jpg")
    write_phoenix(tmp_path, "phoenix/cars/1", None)
    write_phoenix(tmp_path, "phoenix/ships/1", None)
    for root, skipped_count in (tmp_path / "images", 2), (tmp_path / "phoenix", 3):
        files.write_file(root / "docs/figure.png", colour_figure)
        files.write_file(root / "tools/convert.c", b"int main;")
        dataset = load_dataset(root)
        assert (dataset.classes, dataset.skipped) == (("cars", "ships"), {"stray": skipped_count})


def test_example_chip_among_the_tools_of_a_disc_is_skipped(disc_root):
    write_phoenix(disc_root, "TOOLS/HB03333.015", "t72_tank")
    assert count_labels(disc_root) == {"T72": 2, "BMP2": 1}


def test_real_mstar_class_counts(real_data_directory):
    assert count_labels(real_data_directory / "mstar3") == {"BMP2": 232, "BTR70": 233, "T72": 232}
