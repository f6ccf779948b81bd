"""Chip metadata in the file and directory names of the SAMPLE and MSTAR datasets."""

import re
from typing import Final

from msgspec import Struct

from rangeline.shared.chips import GroundTruth
from rangeline.shared.read_options import Scaling

_SAMPLE_NAME_PATTERN: Final = re.compile(
    r"(?P<label>[^_]+)_(?P<origin>real|synth)_[a-z]_elevdeg_(?P<depression>\d{1,3})"
    r"_azcenter_(?P<azimuth>\d{1,3}_\d{1,3})_serial_(?P<serial>[a-z0-9]+)"
)
_MSTAR_NAME_PATTERN: Final = re.compile(r"hb\d{5}(?!\d)")
_SCALING_BY_DIRECTORY: Final[dict[str, Scaling]] = {"decibel": "decibel", "qpm": "qpm"}
_MAX_DIRECTORY_DEPTH: Final = 3
"""SAMPLE's tree is <scaling>/<origin>/<class>/<file>; higher directories are user-defined."""
_MAX_PATH_CHARACTERS: Final = 1024


class PathMetadata(Struct, frozen=True, kw_only=True):
    stem: str
    """The part of the file name that all encodings of one chip have in common."""
    is_sample: bool
    is_mstar: bool
    scaling: Scaling | None
    truth: GroundTruth

    def merge_truth(self, header: GroundTruth) -> GroundTruth:
        """Return the ground truth of a file's `header`, with missing fields taken from its path."""
        path_truth = self.truth
        return GroundTruth(
            label=header.label or path_truth.label,
            serial=header.serial or path_truth.serial,
            azimuth_deg=path_truth.azimuth_deg
            if header.azimuth_deg is None
            else header.azimuth_deg,
            depression_deg=header.depression_deg or path_truth.depression_deg,
            synthetic=header.synthetic or path_truth.synthetic,
        )


def parse_path_metadata(path: str) -> PathMetadata:
    """Parse the metadata in `path`, which may use POSIX or Windows separators."""
    *directories, name = path[-_MAX_PATH_CHARACTERS:].lower().replace("\\", "/").split("/")
    parent_names = directories[::-1][:_MAX_DIRECTORY_DEPTH]
    sample_match, mstar_match = _SAMPLE_NAME_PATTERN.match(name), _MSTAR_NAME_PATTERN.match(name)
    truth = GroundTruth(synthetic="synth" in parent_names or "synthetic" in parent_names)
    if sample_match:
        truth = GroundTruth(
            label=sample_match["label"],
            serial=sample_match["serial"],
            azimuth_deg=float(sample_match["azimuth"].replace("_", ".")),
            depression_deg=float(sample_match["depression"]),
            synthetic=sample_match["origin"] == "synth",
        )
    return PathMetadata(
        stem=mstar_match[0] if mstar_match else name.rpartition(".")[0] or name,
        is_sample=bool(sample_match),
        is_mstar=bool(mstar_match),
        scaling=next(filter(None, map(_SCALING_BY_DIRECTORY.get, parent_names)), None),
        truth=truth,
    )
