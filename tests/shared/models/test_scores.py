import numpy as np
import pytest

from rangeline.shared.models import Scores, fuse_scores
from rangeline.shared.preprocessing import ImagePreprocessor, ProfilePreprocessor


def test_stored_bytes_are_logits_then_the_in_distribution_score():
    scores = Scores.from_bytes(np.arange(6, dtype=np.float32).tobytes(), 2, class_count=2)
    assert scores.logits.tolist() == [[[0, 1], [3, 4]]]
    assert scores.in_distribution_score.tolist() == [[2, 5]]


@pytest.mark.parametrize(
    ("preprocessor", "expected"),
    [
        (ImagePreprocessor(history=2), [0, 0.5, 1.5, 2.5, 3.5]),
        (ProfilePreprocessor(), [0, 1, 2, 3, 4]),
    ],
)
def test_only_image_models_average_their_latest_frames(preprocessor, expected):
    frame_scores = Scores(np.arange(5, dtype=np.float32).reshape(5, 1).repeat(3, axis=1))
    tracks = [range(length) for length in range(1, 6)]
    fused = fuse_scores(frame_scores, tracks, preprocessor.fusion_window)
    assert fused.packed.T.tolist() == [expected] * 3
