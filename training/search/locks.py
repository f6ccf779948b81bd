"""Named inter-process locks for a study. A lock is released when its holder exits or crashes."""

import fcntl
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import sqlalchemy

from rangeline.shared.files import translate_write_errors

_SET_TCP_KEEPALIVE: Final = sqlalchemy.text(
    "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3"
)
"""Makes the server close the connection of an unreachable host, which releases its locks."""


class FileLocks:
    """`flock` locks on the files of one directory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @contextmanager
    def acquire_lock(self, name: str, *, wait: bool = True) -> Iterator[bool]:
        """Hold the lock `name` in the context. Yield False if it is busy and `wait` is false."""
        path = self._directory / name
        with translate_write_errors(path):
            self._directory.mkdir(parents=True, exist_ok=True)
            file = path.open("w")
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_acquired = True
            except BlockingIOError:
                is_acquired = False
            yield is_acquired

    def delete_lock(self, name: str) -> None:
        """Delete the file of a lock that will not be acquired again."""
        (self._directory / name).unlink(missing_ok=True)


class PostgresLocks:
    """Advisory locks. Each uses a dedicated connection, which is closed to release it."""

    def __init__(self, url: str) -> None:
        self._engine = sqlalchemy.create_engine(
            url, poolclass=sqlalchemy.NullPool, isolation_level="AUTOCOMMIT"
        )

    @contextmanager
    def acquire_lock(self, name: str, *, wait: bool = True) -> Iterator[bool]:
        """Hold the lock `name` in the context. Yield False if it is busy and `wait` is false."""
        key = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], signed=True)
        acquire = sqlalchemy.func.pg_advisory_lock if wait else sqlalchemy.func.pg_try_advisory_lock
        with self._engine.connect() as connection:
            connection.execute(_SET_TCP_KEEPALIVE)
            is_acquired = connection.scalar(acquire(sqlalchemy.cast(key, sqlalchemy.BigInteger)))
            yield wait or bool(is_acquired)

    def delete_lock(self, name: str) -> None:
        """Do nothing: PostgreSQL retains no state for a released advisory lock."""
