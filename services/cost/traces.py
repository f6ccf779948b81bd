"""The pre-traced layers of every architecture, so that estimating their cost needs no torch.

python -m rangeline.services.cost.traces          # traces new and changed architectures
python -m rangeline.services.cost.traces NAME...  # and these, after a change to their code
python -m rangeline.services.cost.traces --all
"""

import hashlib
import sys
import zipfile
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Final

import msgspec

from rangeline.costmodel import DEFAULT_SIZE, InputSize, Layers, resize_preprocessor
from rangeline.shared.files import replace_atomically
from rangeline.training.architectures import ARCHITECTURES, Architecture, find_architecture

_ARCHIVE: Final = Path(__file__).with_name("traces.zip")


def compute_trace_key(architecture: Architecture, size: InputSize = DEFAULT_SIZE) -> str:
    """Return the archive key of `architecture` at `size`: its name and a hash of its settings."""
    preprocessor = resize_preprocessor(architecture.preprocessor, size)
    settings = msgspec.json.encode((architecture.builder, architecture.settings, preprocessor))
    return f"{architecture.name}-{hashlib.sha256(settings).hexdigest()[:12]}"


def read_shipped_trace(key: str) -> Layers | None:
    """Return the layers stored under `key` in `traces.zip`, or None if there is no such entry."""
    try:
        return msgspec.json.decode(_open_archive().read(key), type=Layers)
    except KeyError:
        return None


@cache
def _open_archive() -> zipfile.ZipFile:
    return zipfile.ZipFile(_ARCHIVE)


def _update_archive(stale_names: Collection[str]) -> None:
    """Rewrite `traces.zip`, tracing the architectures that are missing or in `stale_names`."""
    from rangeline.training.tracing import trace_architecture

    traces = {}
    for name, architecture in ARCHITECTURES.items():
        key = compute_trace_key(architecture)
        existing_layers = None if name in stale_names else read_shipped_trace(key)
        traces[key] = msgspec.json.encode(existing_layers or trace_architecture(architecture))
    with replace_atomically(_ARCHIVE) as path, zipfile.ZipFile(path, "w") as archive:
        for key, encoded in traces.items():  # no timestamps, so the archive is reproducible
            archive.writestr(zipfile.ZipInfo(key), encoded, zipfile.ZIP_DEFLATED, 9)


if __name__ == "__main__":
    names = sys.argv[1:]
    _update_archive(
        ARCHITECTURES if names == ["--all"] else [find_architecture(n).name for n in names]
    )
