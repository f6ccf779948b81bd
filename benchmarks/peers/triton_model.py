"""The pipeline as a model of Triton's Python backend."""

import os
import sys

if directory := os.environ.get("PEER_NUMPY"):  # the backend ignores PYTHONPATH
    sys.path.insert(0, directory)

import numpy as np
import triton_python_backend_utils as triton
from pipeline import Pipeline


class TritonPythonModel:
    def initialize(self, _):
        self._pipeline = Pipeline()
        if np.__version__.startswith("1."):
            self._to_array, self._to_tensor = triton.Tensor.as_numpy, triton.Tensor
        else:  # those two were built for NumPy 1, and lose the values
            self._to_array, self._to_tensor = np.from_dlpack, triton.Tensor.from_dlpack

    def execute(self, requests):
        inputs = [self._to_array(request.inputs()[0]) for request in requests]
        return [
            triton.InferenceResponse([self._to_tensor("probabilities", probabilities)])
            for probabilities in self._pipeline.predict_requests(inputs)
        ]
