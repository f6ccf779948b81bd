"""The address and credentials of Redis: `RANGELINE_REDIS_URL`, or else the local server's."""

import secrets
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.files import sync_path, translate_write_errors
from rangeline.shared.settings import Settings


def get_redis_url(settings: Settings) -> str:
    """Return the connection URL, including its password.

    Raises `InvalidInputError` for an unknown scheme, or an option that changes the reply format.
    """
    if settings.redis_url is None:
        return f"redis://:{get_local_password(settings)}@{get_redis_address(settings)}"
    url = urlsplit(settings.redis_url)
    if url.scheme not in ("redis", "rediss", "unix"):
        raise InvalidInputError(
            "RANGELINE_REDIS_URL must start with redis://, rediss:// or unix://."
        )
    if options := parse_qs(url.query).keys() & {"protocol", "decode_responses", "legacy_responses"}:
        raise InvalidInputError(f"RANGELINE_REDIS_URL must not set {options.pop()}. Remove it.")
    return settings.redis_url


def get_redis_address(settings: Settings) -> str:
    """Return Redis's `host:port` or socket path, without credentials, for display."""
    if settings.redis_url is None:
        return f"127.0.0.1:{settings.redis_port}"
    url = urlsplit(settings.redis_url)
    return url.netloc.rpartition("@")[2] or url.path


def get_local_password(settings: Settings) -> str:
    """Return the local Redis's password, generating and storing it on first use."""
    path = get_local_redis_directory(settings) / "password"
    if not path.exists():
        temporary_path = path.with_name(f"password-{secrets.token_hex(4)}")
        with translate_write_errors(path):
            try:
                temporary_path.write_text(secrets.token_hex(24))
                sync_path(temporary_path)
                # `write_atomically` would replace a password that a concurrent process has read.
                with suppress(FileExistsError):
                    path.hardlink_to(temporary_path)
            finally:
                temporary_path.unlink(missing_ok=True)
    return path.read_text()


def get_local_redis_directory(settings: Settings) -> Path:
    """Return the local Redis's data directory, creating it with access for this user only."""
    directory = settings.home_directory / "redis"
    with translate_write_errors(directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory
