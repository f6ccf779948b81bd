"""The manifest of a model: its classes, preprocessing, calibration and provenance."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Final

from msgspec import field

from rangeline.shared.chips import Chip, Floats, Pixels
from rangeline.shared.preprocessing import Preprocessor
from rangeline.shared.read_options import DEFAULT_READING, Reading
from rangeline.shared.schema import Record

FORMAT: Final = 4
"""Format 3 lacks `parent` and `chips_file`, 2 also the preprocessor's `reach`, and 1 also `strips`.

The defaults reproduce them.
"""

type PreprocessedChip = tuple[Floats, ...]
"""The output of each member's preprocessor for one chip."""


class Calibration(Record, frozen=True, kw_only=True):
    """Temperatures and out-of-distribution thresholds, interpolated between track lengths."""

    chips: tuple[int, ...] = (1,)
    """The track lengths at which `temperature` and `threshold` were fitted, ascending."""
    temperature: tuple[float, ...] = (1.0,)
    """The divisor of the logits."""
    threshold: tuple[float, ...] | None = None
    """The in-distribution score below which a target gets no label. None disables rejection."""
    familiarity_scale: float = 1.0
    """The median validation score minus the threshold. It normalises the members' margins."""


class Member(Record, frozen=True, kw_only=True):
    """One network. A model has one member, an ensemble several.

    Its graph has one input, shape (batch, *preprocessor.input_shape), whose batch size and sequence
    length are dynamic. Its outputs are `logits` (batch, classes), the in-distribution score
    `familiarity` (batch,), and optionally the embedding `features` (batch, features).
    """

    name: str
    """The stem of its file names, and the name of its input in a queued frame."""
    architecture: str
    preprocessor: Preprocessor = field(name="front_end")
    calibration: Calibration = Calibration()
    n_parameters: int = 0
    chips_file: str = ""
    """The model file with crops of its training chips, if any. Members may share one."""

    @property
    def graph_file(self) -> str:
        return f"{self.name}.onnx"

    @property
    def weights_file(self) -> str:
        return f"{self.name}.safetensors"


class Provenance(Record, frozen=True, kw_only=True):
    """The data, recipe and libraries that produced a model. Inference does not depend on them."""

    run: str = ""
    """The id of the training run, so that a resumed one does not publish twice."""
    parent: str = ""
    """The `NAME@VERSION` that this version was adapted, fine-tuned or calibrated from."""
    data: str = ""
    data_fingerprint: str = ""
    n_chips: int = 0
    skipped: dict[str, int] = field(default_factory=dict)
    """The number of files under `data` that were skipped, by reason."""
    synthetic: bool = False
    """Whether any training chip was simulated rather than measured."""
    recipe: dict[str, Any] = field(default_factory=dict)
    validation_accuracy: dict[str, float] = field(default_factory=dict)
    """Fractions, keyed by track length."""
    cpu_seconds: float = 0.0
    libraries: dict[str, str] = field(default_factory=dict)


class Manifest(Record, frozen=True, kw_only=True):
    """The contents of a version's manifest.json."""

    format: int = FORMAT
    classes: tuple[str, ...]
    members: tuple[Member, ...]
    reading: Reading = DEFAULT_READING
    """The training files' read options: the defaults for input files of the same encoding."""
    provenance: Provenance = field(default_factory=Provenance)
    created: datetime = field(default_factory=lambda: datetime.now(UTC))
    sha256: dict[str, str] = field(default_factory=dict)
    """The checksum of every other file of the model, which the store sets."""

    def preprocess_chip(self, chip: Chip) -> PreprocessedChip:
        return self.preprocess_crops([self.crop_chip(chip)])[0]

    def crop_chip(self, chip: Chip) -> tuple[Pixels, ...]:
        """Return each member's crop of `chip`. Raises `InvalidInputError` if it is unusable."""
        return tuple([member.preprocessor.crop_chip(chip) for member in self.members])

    def preprocess_crops(self, chips: Sequence[tuple[Pixels, ...]]) -> list[PreprocessedChip]:
        """Complete `preprocess_chip` for a batch of `chips`, each a result of `crop_chip`."""
        by_member = (
            member.preprocessor.preprocess_crops([crops[index] for crops in chips])
            for index, member in enumerate(self.members)
        )
        return list(zip(*by_member, strict=True))
