"""Inference with a stored model's graphs on ONNX Runtime."""

import io
import logging
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Final

import numpy as np
import onnxruntime
from onnxruntime.datasets import get_example

from rangeline.shared.chips import Floats
from rangeline.shared.errors import (
    ConflictError,
    InvalidInputError,
    RangelineError,
    UnavailableError,
)
from rangeline.shared.models.batching import iterate_batches_by_length
from rangeline.shared.models.manifest import PreprocessedChip
from rangeline.shared.models.postprocessing import Recognition, compute_recognitions
from rangeline.shared.models.scores import Scores, fuse_scores
from rangeline.shared.models.stored_model import StoredModel
from rangeline.shared.preprocessing import Preprocessor

_MAX_BATCH_VALUE_COUNT: Final = 1 << 16
"""Input elements per session run. Larger batches overflow the CPU cache and waste memory."""
_SCORE_OUTPUT: Final = "familiarity"
_CPU: Final = "CPUExecutionProvider"
_CUDA_PROVIDERS: Final = frozenset({"CUDAExecutionProvider", "TensorrtExecutionProvider"})

_log = logging.getLogger(__name__)


def require_provider(provider: str) -> None:
    """Raise unless the installed ONNX Runtime has `provider`, to prevent a CPU fallback."""
    _preload_libraries(provider)
    if provider not in (available := onnxruntime.get_available_providers()):
        raise InvalidInputError(
            f"RANGELINE_PROVIDER is {provider}, but this ONNX Runtime has only "
            f"{', '.join(available)}. For a GPU, install onnxruntime-gpu instead."
        )


def probe_provider(provider: str) -> None:
    """Raise `UnavailableError` unless `provider` can create a session for a trivial graph."""
    graph_bytes = Path(get_example("sigmoid.onnx")).read_bytes()
    try:
        open_session(graph_bytes, threads=1, provider=provider)
    except UnavailableError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no narrower base class
        raise UnavailableError(f"{provider} did not start: {error}") from None


@cache
def _preload_libraries(provider: str) -> None:
    """Load CUDA and cuDNN from NVIDIA's wheels, which are not on the dynamic linker's path."""
    if provider in _CUDA_PROVIDERS:
        with redirect_stdout(io.StringIO()) as output:  # failures are printed, not raised
            onnxruntime.preload_dlls()
        if reason := output.getvalue().strip():
            _log.warning("CUDA libraries did not load", extra={"reason": reason})


def open_session(
    onnx_bytes: bytes, *, threads: int, provider: str = _CPU
) -> onnxruntime.InferenceSession:
    """Create a session on `provider`, or raise `UnavailableError` if it does not start."""
    _preload_libraries(provider)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # The fallback would replace a failing provider with the CPU, and report it only on stdout.
    session = onnxruntime.InferenceSession(onnx_bytes, options, [provider], enable_fallback=False)
    if provider not in session.get_providers():
        raise UnavailableError(
            f"{provider} did not start. Install the libraries that ONNX Runtime's log names, "
            "or unset RANGELINE_PROVIDER."
        )
    return session


class Graph:
    """An ONNX Runtime session for the graph of one ensemble member."""

    def __init__(self, onnx_bytes: bytes, *, threads: int = 1, provider: str = _CPU) -> None:
        self._session = open_session(onnx_bytes, threads=threads, provider=provider)
        self._input_name = self._session.get_inputs()[0].name
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]

    def compute_scores(self, inputs: Sequence[Floats], score_output: str = _SCORE_OUTPUT) -> Scores:
        """Return the scores of each of `inputs`, or raise `ConflictError` if any is not finite."""
        packed = self.compute_outputs(inputs, ("logits", score_output))
        if np.count_nonzero(np.isfinite(packed)) < packed.size:
            raise ConflictError("the model's graph gave NaN or infinity. Train the model again.")
        return Scores(packed)

    def compute_outputs(self, inputs: Sequence[Floats], output_names: Sequence[str]) -> Floats:
        """Return the named outputs, flattened and concatenated, with one row per input."""
        order, batch_outputs = [], []
        for batch, indices in iterate_batches_by_length(inputs, _MAX_BATCH_VALUE_COUNT):
            order += indices
            outputs = self._session.run(output_names, {self._input_name: batch})
            columns = [output.reshape(len(batch), -1) for output in outputs]
            batch_outputs.append(np.concatenate(columns, 1))
        rows: Floats = np.concatenate(batch_outputs) if len(batch_outputs) > 1 else batch_outputs[0]
        return rows if order == sorted(order) else rows[np.argsort(order)]

    def build_track_scorer(
        self, preprocessor: Preprocessor, chips: Sequence[Floats], score_output: str = _SCORE_OUTPUT
    ) -> Callable[[Sequence[Sequence[int]]], Scores]:
        """Return a function that scores tracks of the preprocessed `chips`, one row per track.

        A sequence network runs once per track. An image network runs once per chip, in this call,
        and its scores are fused per track.
        """
        if preprocessor.input_kind == "sequence":
            return lambda tracks: self.compute_scores(
                [
                    preprocessor.build_sequence([chips[index] for index in track])
                    for track in tracks
                ],
                score_output,
            )
        chip_scores = self.compute_scores(chips, score_output)
        return lambda tracks: fuse_scores(chip_scores, tracks, preprocessor.fusion_window)


class Recognizer:
    """A stored model with the graphs of all its members loaded."""

    def __init__(self, model: StoredModel, *, threads: int = 1, provider: str = _CPU) -> None:
        self.model = model
        self.graphs = [
            Graph(model.read_file(member.graph_file), threads=threads, provider=provider)
            for member in model.manifest.members
        ]

    def compute_frame_scores(self, frames: Sequence[Sequence[Floats]]) -> Scores:
        """Return scores with leading axes (frames, members). A frame has one input per member."""
        inputs_by_member = zip(*frames, strict=True)
        member_scores = map(Graph.compute_scores, self.graphs, inputs_by_member, strict=True)
        return Scores.from_members([*member_scores])

    def recognize(
        self,
        chips: Sequence[PreprocessedChip],
        tracks: Sequence[Sequence[int]],
        score_output: str = _SCORE_OUTPUT,
    ) -> list[Recognition]:
        """Return the recognition after each track's last chip. A track lists indices of `chips`.

        `score_output` names the graph output that is used as the in-distribution score.
        """
        scores = self.compute_track_scores(chips, tracks, score_output)
        return compute_recognitions(self.model.manifest, scores, [len(track) for track in tracks])

    def compute_track_scores(
        self,
        chips: Sequence[PreprocessedChip],
        tracks: Sequence[Sequence[int]],
        score_output: str = _SCORE_OUTPUT,
    ) -> Scores:
        """Return the scores after each track's last chip, with leading axes (tracks, members)."""
        member_scores = []
        for index, member in enumerate(self.model.manifest.members):
            member_chips = [chip[index] for chip in chips]
            score_tracks = self.graphs[index].build_track_scorer(
                member.preprocessor, member_chips, score_output
            )
            member_scores.append(score_tracks(tracks))
        return Scores.from_members(member_scores)


def load_recognizer(model: StoredModel, *, threads: int = 1, provider: str = _CPU) -> Recognizer:
    """Load `model` and validate its outputs with one run.

    Raises `ConflictError` if the model is at fault, and `UnavailableError` if this host is.
    """
    try:
        recognizer = Recognizer(model, threads=threads, provider=provider)
        validate_outputs(recognizer)
    except RangelineError:
        raise
    except MemoryError:
        raise UnavailableError(f"there is not enough memory to load {model.ref}.") from None
    except Exception as error:  # ONNX Runtime's errors have no narrower base class
        if provider == _CPU:
            raise ConflictError(f"model {model.ref} does not run: {error}") from None
        validate_model(model)
        raise UnavailableError(
            f"model {model.ref} runs on the CPU, but not on {provider}: {error}"
        ) from None
    return recognizer


def validate_outputs(recognizer: Recognizer) -> None:
    """Run the graphs on noise, and raise unless they return one finite logit for each class."""
    manifest, rng = recognizer.model.manifest, np.random.default_rng(0)
    inputs = [
        rng.standard_normal(member.preprocessor.input_shape, np.float32)
        for member in manifest.members
    ]
    logit_count = recognizer.compute_frame_scores([inputs]).logits.shape[-1]
    if logit_count != len(manifest.classes):
        raise ConflictError(
            f"model {recognizer.model.ref} returns {logit_count} logits for "
            f"{len(manifest.classes)} classes. Train or import it again."
        )


def validate_model(model: StoredModel) -> None:
    """Raise unless the graphs of `model` load on the CPU and match its manifest."""
    load_recognizer(model)
