"""The training chips that a model retains, for replay and as neighbours. Imports no torch.

A chips file is a gzipped MessagePack list of `_StoredChip`. Serving never reads it.
"""

import gzip
import os
from collections import defaultdict
from pathlib import Path
from typing import Final

import msgspec
import numpy as np

from rangeline.shared.chips import Chip, GroundTruth, Pixels
from rangeline.shared.errors import ConflictError, RangelineError, prefix_errors
from rangeline.shared.models import Member, StoredModel
from rangeline.shared.preprocessing import Preprocessor, get_uniform_indices
from rangeline.training.data.dataset import Dataset, Example, load_dataset
from rangeline.training.selection import Selection

FINGERPRINTS_FILE: Final = "training-chips.txt"
"""The model file that lists the fingerprint of each training chip, one per line."""
MAX_STORED_CHIP_COUNT: Final = 3000

_MAX_PIXEL_BYTES: Final = 32 << 20
"""Before compression. It reduces the chip count for a preprocessor with a large window."""
_SHIFT_MARGIN: Final = 4
"""Pixels around the window, including the centring shift, into which augmentation may shift."""
_COMPANDING_EXPONENT: Final = 3
"""An 8-bit code is 255 · (amplitude / peak)^(1/3): a step is 0.1 dB at the peak, 0.5 at -40 dB."""
_PHASE_STEP_RAD: Final = 2 * np.pi / 256


class _StoredChip(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One crop at the preprocessor's pixel spacing. The field names are a stored format."""

    file_name: bytes
    fingerprint: str
    """The fingerprint of the whole chip, before cropping and quantisation."""
    label: str
    shape: tuple[int, int]
    amplitudes: bytes
    phases: bytes = b""
    is_model_labelled: bool = False
    serial: str | None = None
    azimuth_deg: float | None = None
    depression_deg: float | None = None
    synthetic: bool = False


def encode_stored_chips(data: Dataset, preprocessor: Preprocessor) -> bytes:
    """Return a chips file with `preprocessor`'s crops of a class-balanced subset of `data`."""
    margin = max(_SHIFT_MARGIN - preprocessor.effective_centring_shift, 0)
    rows, columns = preprocessor.get_crop_shape(margin)
    has_phase = preprocessor.trained_on == "complex"
    bytes_per_chip = rows * columns * (1 + has_phase)
    max_count = min(MAX_STORED_CHIP_COUNT, _MAX_PIXEL_BYTES // bytes_per_chip)
    records = []
    for example in select_balanced_subset(data, max_count).examples:
        with prefix_errors(example.path):
            crop = preprocessor.crop_chip(example.chip, margin)
        records.append(_encode_chip(example, crop, has_phase=has_phase))
    return gzip.compress(msgspec.msgpack.encode(records), compresslevel=1, mtime=0)


def read_stored_chips(model: StoredModel, member: Member | None = None) -> Dataset | None:
    """Return the training chips that `model` retains for `member`, or None if it has none.

    The default is the first member that has chips. The chips are crops for that member's
    preprocessor only, and their paths are file names without a directory.
    """
    members = [member] if member else model.manifest.members
    if not (member := next((member for member in members if member.chips_file), None)):
        return None
    encoded = gzip.decompress(model.read_file(member.chips_file))
    records = msgspec.msgpack.decode(encoded, type=list[_StoredChip])
    return Dataset(
        root=model.directory,
        examples=tuple(_decode_chip(record, member.preprocessor) for record in records),
        reading=model.manifest.reading,
    )


def load_training_chips(model: StoredModel, member: Member | None = None) -> Dataset:
    """Return `read_stored_chips`, or else the chips in the directory of `model`'s provenance.

    Raises `ConflictError` if that directory no longer holds exactly the training chips.
    """
    if data := read_stored_chips(model, member):
        return data
    manifest, provenance = model.manifest, model.manifest.provenance
    if not provenance.data_fingerprint:
        raise ConflictError(
            f"{model.ref} does not store its training chips, and its provenance does not name one "
            "dataset. Train it, or each member of the ensemble, again."
        )
    try:
        data = load_dataset(
            Path(provenance.data),
            model_defaults=manifest.reading,
            selection=Selection(classes=manifest.classes),
        )
    except RangelineError as error:
        cause = f"cannot be read ({str(error).strip().rstrip('.')})"
    else:
        # The provenance lacks the training's selection, so the fingerprints reproduce it.
        if fingerprints := read_training_fingerprints(model):
            is_selected = [example.fingerprint in fingerprints for example in data.examples]
            data = data.select_examples(np.flatnonzero(is_selected).tolist())
        if data.fingerprint == provenance.data_fingerprint:
            return data
        cause = "now holds different chips"
    raise ConflictError(
        f"{model.ref} does not store its training chips, and {provenance.data} {cause}. "
        "Restore the training data at that path, or train the model again."
    )


def read_training_fingerprints(model: StoredModel) -> set[str]:
    """Return the fingerprints of the training chips; empty for a model trained elsewhere."""
    if FINGERPRINTS_FILE not in model.files:
        return set()
    return set(model.read_file(FINGERPRINTS_FILE).decode().split())


def select_balanced_subset(data: Dataset, max_count: int) -> Dataset:
    """Return about `max_count` chips at most, evenly spaced over each class's vehicles and aspects.

    Classes get equal quotas, and a small class's unused quota goes to the others. A class's
    model-labelled chips have a separate quota, so that they cannot displace all of its others.
    """
    strata = defaultdict(list)
    for vehicle_indices in data.group_by_vehicle():
        for index in vehicle_indices:
            example = data.examples[index]
            strata[example.label, example.is_model_labelled].append(index)
    selected: list[int] = []
    for rank, indices in enumerate(sorted(strata.values(), key=len)):
        quota = max((max_count - len(selected)) // (len(strata) - rank), 1)
        selected += [indices[position] for position in get_uniform_indices(len(indices), quota)]
    return data.select_examples(sorted(selected))


def _encode_chip(example: Example, crop: Pixels, *, has_phase: bool) -> _StoredChip:
    amplitudes = np.abs(crop)
    codes = np.rint(255 * (amplitudes / amplitudes.max()) ** (1 / _COMPANDING_EXPONENT))
    phases = b""
    if has_phase:
        phases = (np.rint(np.angle(crop) / _PHASE_STEP_RAD) % 256).astype(np.uint8).tobytes()
    return _StoredChip(
        file_name=os.fsencode(example.path.name),
        fingerprint=example.fingerprint,
        label=example.label,
        shape=crop.shape,
        amplitudes=codes.astype(np.uint8).tobytes(),
        phases=phases,
        is_model_labelled=example.is_model_labelled,
        serial=example.truth.serial,
        azimuth_deg=example.truth.azimuth_deg,
        depression_deg=example.truth.depression_deg,
        synthetic=example.truth.synthetic,
    )


def _decode_chip(record: _StoredChip, preprocessor: Preprocessor) -> Example:
    codes = np.frombuffer(record.amplitudes, np.uint8)
    pixels: Pixels = (codes / np.float32(255)) ** _COMPANDING_EXPONENT
    if record.phases:
        phases = np.frombuffer(record.phases, np.uint8) * np.float32(_PHASE_STEP_RAD)
        pixels = pixels * np.exp(1j * phases)
    return Example(
        path=Path(os.fsdecode(record.file_name)),
        label=record.label,
        chip=Chip(
            pixels=pixels.reshape(record.shape),
            kind=preprocessor.trained_on,
            spacing_m=preprocessor.spacing_m,
        ),
        truth=GroundTruth(
            label=record.label,
            serial=record.serial,
            azimuth_deg=record.azimuth_deg,
            depression_deg=record.depression_deg,
            synthetic=record.synthetic,
        ),
        is_model_labelled=record.is_model_labelled,
        source_fingerprint=record.fingerprint,
    )
