"""A real file system of a few megabytes, for tests of a full disk."""

import errno
import subprocess
from contextlib import contextmanager

import pytest


class SmallDisk:
    def __init__(self, root):
        self.root = root
        self._filler_path = root / "filler"

    def fill(self):
        """Write to a filler file until no block is free."""
        with self._filler_path.open("ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def free(self):
        self._filler_path.unlink(missing_ok=True)


@contextmanager
def mount_small_disk(root, size_mib):
    """Mount a tmpfs of `size_mib` at `root`. Skips the test where mounting is not permitted."""
    root.mkdir(parents=True, exist_ok=True)
    command = ["mount", "-t", "tmpfs", "-o", f"size={size_mib}m", "tmpfs", root]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root, or `unshare --map-root-user --mount`")
    try:
        yield SmallDisk(root)
    finally:
        subprocess.run(["umount", "--lazy", root], check=True)
