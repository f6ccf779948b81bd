"""Creates compose's tokens and passwords: `python -m rangeline.deploy.secrets DIRECTORY`.

Each subdirectory is a volume, mounted only in the containers that need its secrets. The mounts
keep them private: the files are world-readable, since each image has a different user.
"""

import secrets
import sys
from pathlib import Path

from rangeline.shared.errors import RangelineError
from rangeline.shared.files import replace_atomically


def create_secrets(root: Path) -> None:
    """Generate the secrets that are missing under `root`, and write the URLs that embed them."""

    def ensure_secret(name: str) -> str:
        if not (root / name).exists():
            _write_secret(root / name, secrets.token_hex(24))
        return (root / name).read_text().strip()

    for name in "services/token", "services/sender-token", "grafana/password":
        ensure_secret(name)
    redis_password, postgres_password = (
        ensure_secret("redis/password"),
        ensure_secret("postgres/password"),
    )
    _write_secret(root / "redis/password.conf", f"requirepass {redis_password}")
    _write_secret(root / "services/redis-url", f"redis://:{redis_password}@redis:6379")
    _write_secret(
        root / "services/study-url",
        f"postgresql://studies:{postgres_password}@postgres:5432/studies",
    )


def _write_secret(path: Path, line: str) -> None:
    """Write `line` to `path` unless it is unchanged, so that a restart succeeds on a full disk."""
    if path.exists() and path.read_text() == f"{line}\n":
        return
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(f"{line}\n")
        temporary_path.chmod(0o644)


if __name__ == "__main__":
    try:
        create_secrets(Path(sys.argv[1]))
    except RangelineError as error:
        sys.exit(f"error: {error}")
