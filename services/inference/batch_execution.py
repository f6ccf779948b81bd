"""Synchronous execution of one batch, in which a failing item does not fail the others."""

import itertools
from collections.abc import Callable, Sequence

from rangeline.services.inference.targets import RecognitionTarget
from rangeline.services.runtime.handlers import to_public_error
from rangeline.services.runtime.preprocessing import preprocess_sources
from rangeline.services.streams import FrameEntry
from rangeline.shared.errors import InvalidInputError, RangelineError
from rangeline.shared.models import PreprocessedChip, validate_threshold
from rangeline.shared.models.recognizer import Recognizer
from rangeline.shared.results import Answer

type TargetResult = Answer | RangelineError
type BatchFunction[Item, Output] = Callable[
    [Recognizer, Sequence[Item]], Sequence[Output | RangelineError]
]


def run_with_error_isolation[Item, Output](
    function: BatchFunction[Item, Output], recognizer: Recognizer, batch: Sequence[Item]
) -> list[Output | RangelineError]:
    """Apply `function` to `batch`. If it raises, retry per item, so only failing items fail."""
    try:
        return list(function(recognizer, batch))
    except Exception as error:
        if len(batch) == 1:
            return [to_public_error(error)]
    return [
        output
        for item in batch
        for output in run_with_error_isolation(function, recognizer, [item])
    ]


def score_entries(recognizer: Recognizer, entries: Sequence[FrameEntry]) -> list[bytes]:
    """Return the packed scores of each queued frame, as `FrameOutcome` stores them."""
    manifest = recognizer.model.manifest
    scores = recognizer.compute_frame_scores([entry.get_inputs(manifest) for entry in entries])
    return [frame_scores.tobytes() for frame_scores in scores.packed]


def recognize_targets(
    recognizer: Recognizer, targets: Sequence[RecognitionTarget]
) -> list[TargetResult]:
    """Return each target's prediction, or the error of its threshold or first invalid chip."""
    model = recognizer.model
    sources = [source for target in targets for source in target.chips]
    chips_or_errors = iter(preprocess_sources(model.manifest, sources))
    chips: list[PreprocessedChip] = []
    tracks, errors = [], list[RangelineError | None]()
    for target in targets:
        start, error = len(chips), None
        try:
            validate_threshold(target.threshold, model.manifest)
        except InvalidInputError as threshold_error:
            error = to_public_error(threshold_error)
        for chip in itertools.islice(chips_or_errors, len(target.chips)):
            if isinstance(chip, tuple):
                chips.append(chip)
            else:
                error = error or chip
        errors.append(error)
        if error:
            del chips[start:]
        else:
            tracks.append(range(start, len(chips)))
    recognitions = iter(recognizer.recognize(chips, tracks) if tracks else ())
    return [
        error or model.to_answer(next(recognitions).apply_threshold(target.threshold))
        for target, error in zip(targets, errors, strict=True)
    ]
