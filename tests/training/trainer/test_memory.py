"""Available memory under cgroup limits, read from a copy of the kernel's file layout."""

import pytest

from rangeline.training.trainer.memory import get_available_bytes

MIB = 1 << 20
V1_FILES = {
    "memory.limit_in_bytes": 100 * MIB,
    "memory.usage_in_bytes": 90 * MIB,
    "memory.stat": f"inactive_file 1\ntotal_inactive_file {15 * MIB}\ntotal_active_file {5 * MIB}",
}
V2_FILES = {
    "memory.max": 100 * MIB,
    "memory.current": 90 * MIB,
    "memory.stat": f"anon {70 * MIB}\ninactive_file {15 * MIB}\nactive_file {5 * MIB}",
}


def write_files(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name).write_text(f"{content}\n")


@pytest.mark.parametrize(
    ("membership", "limited_directory", "files"),
    [
        ("0::/", "", V2_FILES),
        ("0::/pod/container", "pod", V2_FILES),
        ("5:cpu:/\n4:memory:/docker/abc\n0::/", "memory", V1_FILES),
        ("4:memory:/docker/abc", "memory/docker/abc", V1_FILES),
    ],
)
def test_usage_is_subtracted_from_a_cgroup_limit(membership, limited_directory, files, tmp_path):
    write_files(tmp_path / "proc/self", {"cgroup": membership})
    write_files(tmp_path / "sys/fs/cgroup" / limited_directory, files)
    assert get_available_bytes(tmp_path) == 30 * MIB


def test_host_memory_applies_without_a_cgroup_limit(tmp_path):
    assert get_available_bytes(tmp_path) > 100 * MIB
    write_files(tmp_path / "proc/self", {"cgroup": "0::/"})
    write_files(tmp_path / "sys/fs/cgroup", V2_FILES | {"memory.max": "max"})
    assert get_available_bytes(tmp_path) > 100 * MIB
