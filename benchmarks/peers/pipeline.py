"""The peers' model code: NumPy preprocessing and ONNX Runtime, as an expert would write it.

It runs in the peers' venv, and reads its settings from the directory that PEER_MODEL names.
"""

import json
import os
from pathlib import Path
from types import SimpleNamespace

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import scipy.fft

CLIPPED_FRACTION = 0.03
BRIGHTNESS_THRESHOLD = 3
SHADOW_ROW_OFFSET = 4


class Pipeline:
    def __init__(self):
        directory = Path(os.environ["PEER_MODEL"])
        self._preprocessor = preprocessor = SimpleNamespace(
            **json.loads((directory / "preprocessor.json").read_text())
        )
        self._profile_matrix = (
            _build_look_matrix(preprocessor)
            if preprocessor.looks
            else _build_band_matrix(preprocessor)
        )
        self._crop_shape = [
            n + 2 * preprocessor.reach for n in (preprocessor.rows, preprocessor.columns)
        ]
        row_offset, column_offset = np.indices(self._crop_shape, np.float32).reshape(2, -1)
        self._centroid_basis = np.array(
            [row_offset - SHADOW_ROW_OFFSET, column_offset, np.ones_like(row_offset)]
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(directory / "graph.onnx", options)

    def predict_chips(self, batches):
        """Return probabilities for batches of complex chips, each shaped (chip, rows, columns)."""
        preprocessor = self._preprocessor
        rows, columns = self._crop_shape
        top, left = (batches[0].shape[1] - rows) // 2, (batches[0].shape[2] - columns) // 2
        windows = [batch[:, top : top + rows, left : left + columns] for batch in batches]
        windows = np.concatenate(windows) if len(windows) > 1 else windows[0]
        if preprocessor.looks:
            values = np.abs(scipy.fft.ifft(windows))
        else:
            values = _compute_clipped_power(self._centre_targets(np.abs(windows)))
        profiles = self._profile_matrix @ values.swapaxes(1, 2)
        if not preprocessor.looks:
            np.sqrt(profiles, out=profiles)
        if preprocessor.exponent != 1:
            profiles **= preprocessor.exponent
        profiles_per_step = 1 if preprocessor.looks else len(self._profile_matrix)
        scaled = profiles.reshape(-1, profiles_per_step * preprocessor.rows)
        if preprocessor.remove_mean:
            scaled -= scaled.mean(axis=1, keepdims=True)
        scaled *= profiles_per_step**0.5 / np.linalg.norm(scaled, axis=1, keepdims=True)
        return self.predict_sequences([profiles])

    def _centre_targets(self, amplitudes):
        rows, columns, max_shift = (
            self._preprocessor.rows,
            self._preprocessor.columns,
            self._preprocessor.reach,
        )
        pixels = amplitudes.reshape(len(amplitudes), -1)
        bright = (pixels > BRIGHTNESS_THRESHOLD * pixels.mean(axis=1, keepdims=True)).astype(
            np.float32
        )
        windows = np.empty((len(amplitudes), rows, columns), np.float32)
        for index, (row_offset, column_offset, count) in enumerate(
            (bright @ self._centroid_basis.T).tolist()
        ):
            top = min(
                max(round(row_offset / count - rows // 2 - max_shift) + max_shift, 0), 2 * max_shift
            )
            left = min(
                max(round(column_offset / count - columns // 2 - max_shift) + max_shift, 0),
                2 * max_shift,
            )
            windows[index] = amplitudes[index, top : top + rows, left : left + columns]
        return windows

    def predict_sequences(self, batches):
        """Return probabilities for batches of sequences, each shaped (sequence, profile, range)."""
        logits = self._session.run(None, {"input": np.concatenate(batches)})[0]
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    def predict_requests(self, requests):
        """Return each request's probabilities. Requests are float32; chips have I and Q last."""
        if requests[0].ndim == 4:
            probabilities = self.predict_chips(
                [request.view(np.complex64)[..., 0] for request in requests]
            )
        else:
            probabilities = self.predict_sequences(requests)
        return np.split(
            probabilities, np.cumsum([len(request) for request in requests[:-1]], dtype=int)
        )


def _compute_clipped_power(amplitudes):
    """Clip each chip's brightest `CLIPPED_FRACTION` of pixels and square it, in place."""
    pixels = amplitudes.reshape(len(amplitudes), -1)
    rank = int((1 - CLIPPED_FRACTION) * pixels.shape[1])
    np.minimum(pixels, np.partition(pixels, rank)[:, rank, np.newaxis], out=pixels)
    return np.square(amplitudes, out=amplitudes)


def _build_look_matrix(preprocessor):
    means = np.zeros((preprocessor.looks, preprocessor.columns), np.float32)
    occupied = np.arange(preprocessor.looks * preprocessor.bins_per_look)
    means[occupied // preprocessor.bins_per_look, occupied - len(occupied) // 2] = 1
    return means


def _build_band_matrix(preprocessor):
    return np.eye(preprocessor.strips, dtype=np.float32).repeat(
        preprocessor.columns // preprocessor.strips, 1
    )
