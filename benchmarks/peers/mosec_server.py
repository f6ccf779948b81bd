"""The pipeline behind mosec. A request's body is raw float32 rows of the shape in PEER_SHAPE."""

import json
import os

import mosec
import numpy as np
from pipeline import Pipeline

SHAPE = -1, *json.loads(os.environ["PEER_SHAPE"])
MAX_BATCH_SIZE = int(os.environ["PEER_BATCH"])


class RecognitionWorker(mosec.Worker):
    def __init__(self):
        super().__init__()
        self._pipeline = Pipeline()

    def deserialize(self, data):
        return np.frombuffer(data, np.float32).reshape(SHAPE)

    def forward(self, data):
        return (
            self._pipeline.predict_requests(data)
            if MAX_BATCH_SIZE > 1
            else self._pipeline.predict_requests([data])[0]
        )

    def serialize(self, data):
        return data.tobytes()


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(RecognitionWorker, max_batch_size=MAX_BATCH_SIZE, max_wait_time=5)
    server.run()
