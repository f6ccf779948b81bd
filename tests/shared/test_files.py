import pytest

from rangeline.shared.errors import ConflictError, UnavailableError
from rangeline.shared.files import replace_atomically, write_atomically
from support.small_disk import mount_small_disk


def test_write_to_full_disk_keeps_previous_content_and_leaves_no_temporary_file(tmp_path):
    with mount_small_disk(tmp_path / "disk", 1) as disk:
        path = disk.root / "directory" / "file"
        write_atomically(path, b"previous")
        disk.fill()
        with pytest.raises(UnavailableError, match=f"{path}: No space left"):
            write_atomically(path, b"next")
        assert [*path.parent.iterdir()] == [path]
        assert path.read_bytes() == b"previous"

        disk.free()
        write_atomically(path, b"next")
        assert path.read_bytes() == b"next"


def test_interrupted_write_leaves_no_file(tmp_path):
    def write_and_interrupt():
        with replace_atomically(tmp_path / "file") as temporary_path:
            temporary_path.write_text("partial")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert not [*tmp_path.iterdir()]


def test_invalid_path_is_not_reported_as_retryable(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConflictError, match="Check the path"):
        write_atomically(tmp_path / "file" / "child", b"data")
