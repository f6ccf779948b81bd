"""The files of a directory as inputs for recognition, which needs no labels."""

from contextlib import suppress
from pathlib import Path

from rangeline.shared.chips import GroundTruth
from rangeline.shared.errors import InvalidInputError, RangelineError
from rangeline.shared.read_options import Reading
from rangeline.shared.readers import read_chip
from rangeline.training.data.directory_names import add_directory_metadata
from rangeline.training.data.labels import label_chips
from rangeline.training.data.listing import list_chips, skip_duplicate_encodings
from rangeline.training.data.scan import ScanEntry


def list_input_files(root: Path, reading: Reading) -> tuple[list[Path], dict[str, int]]:
    """Return the chip paths under `root`, and the count of skipped files by reason.

    Damaged and unreadable paths are included, so that the caller reports an error for each.
    """
    unreadable_paths: list[Path] = []
    listing = list_chips(root, unreadable_paths.append)
    skip_duplicate_encodings(listing, reading.scaling)
    return [*listing.files, *unreadable_paths], listing.skipped


def label_input_files(root: Path, paths: list[Path], reading: Reading) -> list[ScanEntry[None]]:
    """Return an entry for each of `paths`, with best-effort metadata for grouping into tracks."""
    chips = []
    for path in paths:
        truth = GroundTruth()
        with suppress(RangelineError):  # reported when the file is recognised
            truth = read_chip(path, reading).truth
        chips.append((path, add_directory_metadata(truth, path.parent)))
    try:
        labels = label_chips(root, chips, ())
    except InvalidInputError:  # the directories are not class directories
        labels = [truth.label for _, truth in chips]
    return [
        # A label becomes part of a track name, which must be valid UTF-8.
        ScanEntry(
            path=path,
            label=(label or path.parent.name).encode(errors="replace").decode(),
            truth=truth,
            payload=None,
        )
        for (path, truth), label in zip(chips, labels, strict=True)
    ]
