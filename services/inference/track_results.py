"""Conversion of frame outcomes to results. A result uses exactly the frames up to its frame."""

import time
from collections.abc import Sequence
from typing import Final

import numpy as np

from rangeline.services.streams import FrameHeader, TrackSegment
from rangeline.shared.errors import RangelineError
from rangeline.shared.models import (
    Manifest,
    ModelRef,
    Recognition,
    Scores,
    StoredModel,
    compute_recognitions,
    fuse_scores,
)
from rangeline.shared.results import Result

_EMPTY_RECOGNITION: Final = Recognition(label=None, probabilities={}, chips=0)


def get_previous_frame_count(manifest: Manifest) -> int:
    """Return how many of a track's earlier frames have their scores fused into a result."""
    return max(member.preprocessor.fusion_window for member in manifest.members) - 1


def build_results(
    model: StoredModel, segments: Sequence[TrackSegment]
) -> tuple[list[Result], list[bytes]]:
    """Return one result per outcome, and for each segment the scores that its successor needs."""
    track_scores, retained_scores = _fuse_segments(model.manifest, segments)
    numbered_outcomes = [
        item
        for segment in segments
        for item in enumerate(segment.outcomes, segment.first_sequence_number)
    ]
    chip_counts = [number for number, outcome in numbered_outcomes if outcome.error is None]
    recognitions = iter(compute_recognitions(model.manifest, track_scores, chip_counts))
    name, version, now_ns = model.name, model.version, time.time_ns()
    results = [
        _build_result(outcome.header, name, version, now_ns, outcome.error or next(recognitions))
        for _, outcome in numbered_outcomes
    ]
    return results, retained_scores


def build_error_results(
    ref: str, error: RangelineError, segments: Sequence[TrackSegment]
) -> tuple[list[Result], list[bytes]]:
    """Like `build_results`, but report `error` for every frame: the manifest is unreadable."""
    (name, version), now_ns = ModelRef.parse(ref), time.time_ns()
    assert version is not None  # a queue belongs to one version
    results = [
        _build_result(outcome.header, name, version, now_ns, str(error))
        for segment in segments
        for outcome in segment.outcomes
    ]
    return results, [b""] * len(segments)


def _fuse_segments(
    manifest: Manifest, segments: Sequence[TrackSegment]
) -> tuple[Scores, list[bytes]]:
    """Return the track's scores as of each successful outcome, and each segment's latest scores."""

    def decode_scores(parts: list[bytes]) -> Scores:
        return Scores.from_bytes(b"".join(parts), len(manifest.members), len(manifest.classes))

    if not (previous_frame_count := get_previous_frame_count(manifest)):
        parts = [outcome.scores for segment in segments for outcome in segment.outcomes]
        return decode_scores(parts), [b""] * len(segments)

    segment_scores, retained_scores, track_bounds, start = [], [], [], 0
    for segment in segments:
        parts = [outcome.scores for outcome in segment.outcomes if outcome.error is None]
        scores = decode_scores([segment.previous_scores, *parts]).packed
        segment_scores.append(scores)
        retained_scores.append(scores[-previous_frame_count:].tobytes())
        end = start + len(scores)
        track_bounds += [slice(start, last + 1) for last in range(end - len(parts), end)]
        start = end
    frame_scores = np.concatenate(segment_scores, dtype=np.float64)
    frame_indices = np.arange(len(frame_scores))  # NumPy indexes faster with arrays than ranges
    tracks = [frame_indices[bounds] for bounds in track_bounds]
    member_scores = [
        fuse_scores(Scores(frame_scores[:, index]), tracks, member.preprocessor.fusion_window)
        for index, member in enumerate(manifest.members)
    ]
    return Scores.from_members(member_scores), retained_scores


def _build_result(
    header: FrameHeader, name: str, version: int, now_ns: int, outcome: Recognition | str
) -> Result:
    """Return the result of the frame `header`, whose `outcome` is a recognition or an error."""
    recognition, error = (
        (_EMPTY_RECOGNITION, outcome)
        if isinstance(outcome, str)
        else (outcome.apply_threshold(header.threshold), None)
    )
    return Result(
        track=header.track,
        frame=header.frame,
        source=header.source,
        capture_time_ns=header.capture_time_ns,
        accept_time_ns=header.accept_time_ns,
        answer_time_ns=now_ns,
        model=name,
        version=version,
        label=recognition.label,
        probabilities=recognition.probabilities,
        chips=recognition.chips,
        in_distribution_score=recognition.in_distribution_score,
        error=error,
    )
