import pytest

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.toml import read_toml


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_windows_encodings_are_accepted(tmp_path, encoding):
    (file := tmp_path / "a.toml").write_bytes('# 5 µs at 17°\r\nname = "a"\r\n'.encode(encoding))
    assert read_toml(file) == {"name": "a"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('name = "Gerät"'.encode("cp1252"), "Save it again as UTF-8"),
        (b"a = 1\r\nrate = 2,000\r\n", "line 2.*'rate = 2,000'"),
        ("name = “a”".encode(), 'look like "text"'),
    ],
)
def test_malformed_value_is_rejected(tmp_path, content, message):
    (file := tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(InvalidInputError, match=message):
        read_toml(file)
