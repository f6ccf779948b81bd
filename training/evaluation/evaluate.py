"""Evaluates a stored model with the preprocessor and ONNX graph that serve it. Imports no torch."""

from collections.abc import Sequence
from functools import partial

from rangeline.shared.errors import prefix_errors
from rangeline.shared.models import Manifest, PreprocessedChip, StoredModel
from rangeline.shared.models.recognizer import Recognizer
from rangeline.training.data import Dataset, normalize_class_name
from rangeline.training.data.stored_chips import read_training_fingerprints
from rangeline.training.data.track_protocols import (
    TRACK_LENGTHS,
    build_block_tracks,
    build_set_tracks,
    build_stream_tracks,
)
from rangeline.training.evaluation.results import Evaluation, TrackResult
from rangeline.training.requests import TrackProtocol


def evaluate_model(
    model: StoredModel,
    data: Dataset,
    protocol: TrackProtocol = "stream",
    lengths: Sequence[int] = TRACK_LENGTHS,
    *,
    threshold: float | None = None,
) -> Evaluation:
    """Run `model` on the tracks that `protocol` builds from `data`, for each of `lengths`.

    `data` may have classes that `model` lacks. `threshold` replaces the model's threshold.
    """
    manifest = model.manifest
    true_labels = list_true_labels(data, manifest)
    frames = []
    for example in data.examples:
        with prefix_errors(example.path):
            frames.append(manifest.preprocess_chip(example.chip))
    chip_indices = list(range(len(frames)))  # The source chip of each frame.
    if protocol == "blocks":
        looks_by_chip = [_split_into_looks(manifest, frame) for frame in frames]
        frames = [look for looks in looks_by_chip for look in looks]
        chip_indices = [index for index, looks in enumerate(looks_by_chip) for _ in looks]
        build_tracks = partial(build_block_tracks, data, [len(looks) for looks in looks_by_chip])
    else:
        build_tracks = partial(
            build_stream_tracks if protocol == "stream" else build_set_tracks,
            data.group_by_vehicle(),
        )

    # One call for all lengths, so that an image model runs only once per chip.
    tracks = [track for length in lengths for track in build_tracks(length)]
    results: dict[int, list[TrackResult]] = {length: [] for length in lengths}
    for track, recognition in zip(tracks, Recognizer(model).recognize(frames, tracks), strict=True):
        index = chip_indices[track[0]]
        results[len(track)].append(
            TrackResult(
                first_example=data.examples[index],
                true_label=true_labels[index],
                recognition=recognition.apply_threshold(threshold),
            )
        )

    fingerprints = read_training_fingerprints(model)
    return Evaluation(
        model=model,
        data=data,
        protocol=protocol,
        results=results,
        threshold=threshold,
        training_overlap_count=sum(
            example.fingerprint in fingerprints for example in data.examples
        ),
    )


def list_true_labels(data: Dataset, manifest: Manifest) -> list[str]:
    """Return each example's class, spelled as in `manifest` if that has it."""
    spellings = {normalize_class_name(label): label for label in manifest.classes}
    return [
        spellings.get(normalize_class_name(example.label), example.label)
        for example in data.examples
    ]


def _split_into_looks(manifest: Manifest, chip: PreprocessedChip) -> list[PreprocessedChip]:
    """Split `chip` into one frame per sub-aperture look.

    An ensemble member with fewer steps per chip, such as one whose input is an image or a set of
    cross-range bands, has its steps repeated across those frames.
    """
    steps_by_member = [
        member.preprocessor.split_into_steps(member_input)
        for member, member_input in zip(manifest.members, chip, strict=True)
    ]
    frame_count = max(map(len, steps_by_member))
    return [
        tuple(steps[index * len(steps) // frame_count] for steps in steps_by_member)
        for index in range(frame_count)
    ]
