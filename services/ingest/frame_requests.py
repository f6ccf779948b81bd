"""Resolves the model version of each requested frame, and preprocesses its chip."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import msgspec

from rangeline.services.runtime.handlers import to_public_error
from rangeline.services.runtime.preprocessing import ChipSource, preprocess_sources
from rangeline.services.streams import FrameHeader, PreprocessedFrame
from rangeline.shared.errors import ConflictError, InvalidInputError, RangelineError
from rangeline.shared.models import ModelRef, ModelStore, StoredModel, validate_threshold


class FrameRequest(msgspec.Struct, frozen=True, kw_only=True):
    """A frame as received, before its chip is decoded."""

    header: FrameHeader
    model: str
    """`NAME` or `NAME@VERSION` as requested. It may be empty for a live track."""
    chip_source: ChipSource


def resolve_models(
    requests: Sequence[FrameRequest], pinned: Mapping[str, str], store: ModelStore
) -> Iterator[StoredModel | RangelineError]:
    """Yield the model or the error of each request. `pinned` maps live tracks to `NAME@VERSION`.

    Stops before a request whose error depends on whether an earlier request starts its track.
    """
    open_model, resolved = cache(store.open_model), dict(pinned)
    for request in requests:
        track = request.header.track
        try:
            request.header.validate_fields()
            model = open_model(_resolve_model_ref(request, resolved), in_use=track in resolved)
            validate_threshold(request.header.threshold, model.manifest)
        except Exception as error:  # one frame's error must not affect the others
            if track in resolved and track not in pinned:
                return
            yield to_public_error(error)
        else:
            resolved.setdefault(track, model.ref)
            yield model


def preprocess_requests(
    requests: Sequence[FrameRequest],
    models: Sequence[StoredModel | RangelineError],
    pinned: Mapping[str, str],
) -> list[PreprocessedFrame | RangelineError]:
    """Return a preprocessed frame or an error for each of the first `len(models)` requests.

    The chips of one model are preprocessed as a batch. A frame may start a new track only if its
    track is not in `pinned`.
    """
    sources: dict[StoredModel, list[ChipSource]] = defaultdict(list)
    for request, model in zip(requests, models, strict=False):
        if isinstance(model, StoredModel):
            sources[model].append(request.chip_source)
    inputs_by_model = {
        model: iter(preprocess_sources(model.manifest, model_sources))
        for model, model_sources in sources.items()
    }

    def build_frame(
        request: FrameRequest, model: StoredModel | RangelineError
    ) -> PreprocessedFrame | RangelineError:
        if isinstance(model, RangelineError):
            return model
        if isinstance(inputs := next(inputs_by_model[model]), RangelineError):
            return inputs
        return PreprocessedFrame(
            request.header, model, inputs, can_start_track=request.header.track not in pinned
        )

    return list(map(build_frame, requests, models, strict=False))


def _resolve_model_ref(request: FrameRequest, pinned: Mapping[str, str]) -> str:
    """Return the model pinned to the request's track, or for a new track the requested model."""
    track, requested_ref = request.header.track, request.model
    ref = pinned.get(track, requested_ref)
    if not ref:
        raise InvalidInputError(f"track {track!r} is new, so this frame must name a model.")
    if requested_ref and requested_ref != ref and requested_ref != ModelRef.parse(ref).name:
        raise ConflictError(
            f"track {track!r} began with {ref}, so it cannot use {requested_ref[:80]!r}. "
            "End the track first, or choose another name for it."
        )
    return ref
