"""Decodes MATLAB 7.3 files, which are HDF5, in a child process.

A damaged file can crash the HDF5 library, so the child has time and memory limits. It starts with
the first such file and exits when its parent does.
"""

import io
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from typing import BinaryIO, Final

import msgspec
import numpy as np

from rangeline.shared.chips import GroundTruth
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import PixelWindow, Radar, Spacing
from rangeline.shared.readers.formats.decoded_image import DecodedImage

_DECODE_TIMEOUT_S: Final = 3
_MAX_MEMORY_BYTES: Final = 1 << 30
_CHILD_LOCK: Final = threading.Lock()


class _Reply(msgspec.Struct):
    """The child's response: the pixels as `.npy` with their metadata, or one of two errors."""

    npy: bytes = b""
    radar: Radar | None = None
    spacing_m: Spacing | None = None
    truth: GroundTruth = GroundTruth()
    input_error: str = ""
    decode_error: str = ""


def decode_matlab_hdf5(file: BinaryIO, window: PixelWindow | None) -> DecodedImage:
    """Decode `file` in the child process. After a crash or timeout, the next call restarts it."""
    request, response = msgspec.msgpack.encode([file.read(), window]), b""
    with _CHILD_LOCK:
        child, connection = _get_child_process(os.getpid())
        try:
            connection.send_bytes(request)
            response = connection.recv_bytes()
        except EOFError, ConnectionError:
            raise ValueError("the HDF5 library crashed or hung on it") from None
        finally:
            if not response:  # also after an interruption, which would leave a stale reply waiting
                _get_child_process.cache_clear()
                child.kill()
                child.wait()
    reply = msgspec.msgpack.decode(response, type=_Reply)
    if not reply.npy:
        raise (
            InvalidInputError(reply.input_error)
            if reply.input_error
            else ValueError(reply.decode_error)
        )
    pixels = np.load(io.BytesIO(reply.npy), allow_pickle=False)
    return DecodedImage(
        pixels=pixels, radar=reply.radar, spacing_m=reply.spacing_m, truth=reply.truth
    )


@cache
def _get_child_process(parent_pid: int) -> tuple[subprocess.Popen[bytes], Connection]:
    """Return the decoder process and its connection, starting it on first use.

    `parent_pid` is the cache key, so that a forked process does not use its parent's decoder.
    """
    parent_connection, child_connection = Pipe()
    with child_connection:
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as reader; reader.serve_requests()"],
            stdin=child_connection.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
        )
    return child, parent_connection


def serve_requests() -> None:
    """Run the child: serve decode requests on standard input, a socket, until it closes."""
    from rangeline.shared.readers.formats.hdf5 import decode_hdf5

    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    connection = Connection(sys.stdin.fileno())
    while True:
        data, window = msgspec.msgpack.decode(connection.recv_bytes())
        signal.alarm(_DECODE_TIMEOUT_S)
        try:
            image = decode_hdf5(data, window and tuple(window))
            np.save(npy := io.BytesIO(), image.pixels, allow_pickle=False)
            reply = _Reply(npy.getvalue(), image.radar, image.spacing_m, image.truth)
        except InvalidInputError as error:
            reply = _Reply(input_error=str(error))
        except Exception as error:
            reply = _Reply(decode_error=str(error))
        signal.alarm(0)
        connection.send_bytes(msgspec.msgpack.encode(reply))
