"""The memory that this process can still allocate, on a host or in a container."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Final, NamedTuple

import psutil


class _CgroupLayout(NamedTuple):
    mount_point: str
    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, ...]
    """Keys of `memory.stat` for usage that the kernel reclaims before it kills a process."""


_CGROUP_V1: Final = _CgroupLayout(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_CGROUP_V2: Final = _CgroupLayout(
    "sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")
)


def get_available_bytes(root: Path = Path("/")) -> int:
    """Return the smallest of the host's available memory and each enclosing cgroup's.

    `root` is the directory that contains `proc` and `sys`.
    """
    available_bytes: int = psutil.virtual_memory().available
    for directory, layout in _list_memory_cgroups(root):
        with suppress(OSError, ValueError):  # The cgroup is not visible, or its limit is "max".
            available_bytes = min(available_bytes, _read_available_bytes(directory, layout))
    return available_bytes


def _list_memory_cgroups(root: Path) -> Iterator[tuple[Path, _CgroupLayout]]:
    """Yield this process's cgroups and their ancestors; a container mounts its own as the root."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # Not Linux.
        return
    for line in lines:
        _, controllers, cgroup_path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            layout = _CGROUP_V1 if controllers else _CGROUP_V2
            relative_path = PurePosixPath(cgroup_path.lstrip("/"))
            for path in (relative_path, *relative_path.parents):
                yield root / layout.mount_point / path, layout


def _read_available_bytes(directory: Path, layout: _CgroupLayout) -> int:
    limit_bytes = int((directory / layout.limit_file).read_text())
    usage_bytes = int((directory / layout.usage_file).read_text())
    page_cache_bytes = 0
    with suppress(OSError):  # Some sandboxes provide no statistics.
        rows = map(str.split, (directory / "memory.stat").read_text().splitlines())
        page_cache_bytes = sum(int(row[1]) for row in rows if row[0] in layout.page_cache_keys)
    return max(limit_bytes - usage_bytes + page_cache_bytes, 0)
