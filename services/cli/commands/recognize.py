"""`rangeline recognize`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final, NamedTuple

from typer import Argument, Exit, Option

from rangeline.services.cli.options import (
    JsonOption,
    ModelOption,
    ThresholdOption,
    add_reading_options,
)
from rangeline.services.cli.output.console import print_error, print_notice
from rangeline.services.cli.output.predictions import print_prediction
from rangeline.services.cli.request_files import open_local_store, require_train_extra
from rangeline.shared.errors import RangelineError, prefix_errors
from rangeline.shared.read_options import Reading
from rangeline.shared.settings import Settings

if TYPE_CHECKING:
    from rangeline.shared.models import Manifest, PreprocessedChip
    from rangeline.shared.models.recognizer import Recognizer

_BATCH_SIZE: Final = 64
_MAX_EXPLAINED_TARGETS: Final = 4


class _Target(NamedTuple):
    """The valid files of one target, oldest first, and their preprocessed chips."""

    files: list[Path]
    chips: list[PreprocessedChip]


@add_reading_options
def recognize_files(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="PATH",
            help="Chip files, or directories of them. Without --fuse, each is a separate target.",
        ),
    ],
    model: ModelOption,
    reading: Reading,
    threshold: ThresholdOption = None,
    fuse: Annotated[
        bool, Option("--fuse", help="Treat all files as one target's track, oldest first.")
    ] = False,
    explain: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Plot the occlusion map, nearest training chips and scores of the first "
            f"{_MAX_EXPLAINED_TARGETS} targets, as a PNG.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Classify each file locally, without a server."""
    from rangeline.shared.models import validate_threshold
    from rangeline.shared.models.recognizer import Recognizer

    if explain:
        require_train_extra("--explain", "matplotlib")
    stored = open_local_store().open_model(model)
    validate_threshold(threshold, stored.manifest)
    recognizer = Recognizer(stored, threads=Settings.from_environment().threads)
    files, has_listing_error = [], False
    for path in paths:
        try:
            files += _list_files(path, reading)
        except RangelineError as error:
            print_error(error)
            has_listing_error = True
    targets = _preprocess_files(files, reading, stored.manifest)
    files_by_target: list[list[Path]] = []
    for batch in batched(_fuse_targets(targets) if fuse else targets, _BATCH_SIZE, strict=False):
        _print_predictions(recognizer, batch, threshold, as_json)
        files_by_target += [target.files for target in batch]
    if explain and files_by_target:
        _explain_targets(recognizer, files_by_target, reading, threshold, explain)
    raise Exit(has_listing_error or sum(map(len, files_by_target)) < len(files))


def _print_predictions(
    recognizer: Recognizer, targets: Sequence[_Target], threshold: float | None, as_json: bool
) -> None:
    chips: list[PreprocessedChip] = []
    tracks = []
    for target in targets:
        tracks.append(range(len(chips), len(chips) + len(target.chips)))
        chips += target.chips
    for target, recognition in zip(targets, recognizer.recognize(chips, tracks), strict=True):
        answer = recognizer.model.to_answer(recognition.apply_threshold(threshold))
        print_prediction(_describe_files(target.files), answer, as_json, file=target.files[-1])


def _explain_targets(
    recognizer: Recognizer,
    files_by_target: Sequence[Sequence[Path]],
    reading: Reading,
    threshold: float | None,
    output_path: Path,
) -> None:
    """Plot the first targets' explanations at `output_path`, and print each decision's reason."""
    from rangeline.shared.readers import read_chip
    from rangeline.training.explanations import Explainer, save_explanation_figure

    explainer, explanations = Explainer(recognizer), []
    for files in files_by_target[:_MAX_EXPLAINED_TARGETS]:
        chips = [read_chip(file, reading, recognizer.model.manifest.reading).chip for file in files]
        title, explanation = _describe_files(files), explainer.explain_target(chips, threshold)
        print_notice(f"{title}  {explanation.describe_decision()}")
        explanations.append((title, explanation))
    save_explanation_figure(explanations, output_path)
    print_notice(
        f"Explained {len(explanations)} of {len(files_by_target):,} targets in {output_path}."
        if len(files_by_target) > 1
        else f"Wrote the explanation to {output_path}."
    )


def _describe_files(files: Sequence[Path]) -> str:
    return str(files[-1]) + (f" and {len(files) - 1:,} earlier" if len(files) > 1 else "")


def _preprocess_files(files: list[Path], reading: Reading, manifest: Manifest) -> Iterator[_Target]:
    """Yield each valid file as a target, and print the errors of the others.

    The equivalent function of the services imports gRPC, which would slow startup.
    """
    from rangeline.shared.readers import read_chip

    for file in files:
        try:
            chip = read_chip(file, reading, manifest.reading).chip
            with prefix_errors(file):
                yield _Target([file], [manifest.preprocess_chip(chip)])
        except RangelineError as error:
            print_error(error)


def _fuse_targets(targets: Iterable[_Target]) -> list[_Target]:
    """Return one target with the chips of all `targets`, or none if there are none."""
    fused = _Target([], [])
    for target in targets:
        fused.files.extend(target.files)
        fused.chips.extend(target.chips)
    return [fused] if fused.files else []


def _list_files(path: Path, reading: Reading) -> list[Path]:
    """Return the chip files in the directory `path`, or else `path` itself."""
    if not path.is_dir():
        return [path]
    from rangeline.services.cli.chip_files import list_chip_files

    return list_chip_files(path, reading)
