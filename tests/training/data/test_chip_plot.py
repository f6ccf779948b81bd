import pytest

from rangeline.shared.chips import Chip
from rangeline.shared.errors import InvalidInputError, UnavailableError
from rangeline.training.data.chip_plot import save_chip_plot
from support.chip_files import generate_speckle
from support.small_disk import mount_small_disk

CHIPS = [("chip", Chip(pixels=generate_speckle(), kind="complex"))]


def test_full_disk_preserves_the_previous_plot(tmp_path):
    with mount_small_disk(tmp_path / "disk", 1) as disk:
        path = disk.root / "plots" / "chips.png"
        save_chip_plot(CHIPS, path)
        previous_content = path.read_bytes()
        disk.fill()
        with pytest.raises(UnavailableError, match=f"{path}: No space left"):
            save_chip_plot(CHIPS * 2, path)
        assert [*path.parent.iterdir()] == [path]
        assert path.read_bytes() == previous_content


def test_format_defaults_to_png_and_an_unknown_suffix_is_rejected(tmp_path):
    save_chip_plot(CHIPS, path := tmp_path / "chips")
    assert path.read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InvalidInputError, match=r"chips\.xyz cannot be written.*not supported"):
        save_chip_plot(CHIPS, tmp_path / "chips.xyz")
    assert [*tmp_path.iterdir()] == [path]
