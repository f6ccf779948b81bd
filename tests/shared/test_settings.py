"""Settings that are read from files, as container secrets are, and path validation."""

import pytest

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.settings import Settings


@pytest.fixture
def token_file(tmp_path, monkeypatch):
    monkeypatch.delenv("RANGELINE_TOKEN", raising=False)
    monkeypatch.setenv("RANGELINE_TOKEN_FILE", str(tmp_path / "token"))
    return tmp_path / "token"


@pytest.mark.parametrize("content", [b"secret", b"secret\n", b"\xef\xbb\xbfsecret\r\n"])
def test_file_supplies_the_value_unless_the_variable_is_set(token_file, content, monkeypatch):
    token_file.write_bytes(content)
    assert Settings.from_environment().token == "secret"
    monkeypatch.setenv("RANGELINE_TOKEN", "explicit")
    assert Settings.from_environment().token == "explicit"


@pytest.mark.parametrize("content", [None, b"\n", b"two\nlines", "secret".encode("utf-16")])
def test_unusable_file_is_named_in_the_error(token_file, content):
    if content is not None:
        token_file.write_bytes(content)
    with pytest.raises(InvalidInputError, match=f"RANGELINE_TOKEN_FILE={token_file}"):
        Settings.from_environment()


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HOME", "s3://bucket/x"),
        ("HOME", "file:///data"),
        ("DATA_ROOTS", "/data:gs://bucket"),
        ("TLS_CERTIFICATE", "https://user:secret@host/chain.pem"),
        ("TLS_KEY", "vault://key"),
        ("TOKEN_FILE", "https://user:secret@host/token"),
    ],
)
def test_url_in_a_path_setting_is_rejected(variable, value, monkeypatch):
    monkeypatch.setenv(f"RANGELINE_{variable}", value)
    with pytest.raises(InvalidInputError, match=f"RANGELINE_{variable} must be .* path") as raised:
        Settings.from_environment()
    assert "secret" not in str(raised.value)


def test_path_with_a_colon_is_accepted():
    settings = Settings(home="/data/12:30", data_roots="/a:/b://c:~/d")
    assert settings.home_directory.name == "12:30"
