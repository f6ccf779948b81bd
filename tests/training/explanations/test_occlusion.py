"""Occlusion maps locate the pixels that a linear graph with known weights depends on."""

import numpy as np
import onnx
import pytest

from rangeline.shared.chips import Chip
from rangeline.shared.models import Calibration, Manifest, Member
from rangeline.shared.models.recognizer import Recognizer
from rangeline.shared.preprocessing import ImagePreprocessor, ProfilePreprocessor
from rangeline.training.explanations import Explainer, save_explanation_figure
from rangeline.training.explanations.occlusion import compute_occlusion_map


def build_recognizer(store, preprocessor, weights):
    """Publish a model whose first logit is `weights` times the input's mean along its first axis.

    Like a graph of 0.3.0, it has no component scores. Its in-distribution score is at most -2.
    """
    input_shape = ", ".join(["batch", "length", *map(str, weights.shape)])
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        linear (float[{input_shape}] input) => (float[batch, 2] logits, float[batch] familiarity) {{
            mean = ReduceMean<axes=[1], keepdims=0>(input)
            flattened = Flatten(mean)
            logits = MatMul(flattened, weights)
            familiarity = ReduceMin<axes=[1], keepdims=0>(logits)
        }}""")
    matrix = np.float32([weights.ravel(), 0 * weights.ravel()]).T
    model.graph.initializer.append(onnx.numpy_helper.from_array(matrix, "weights"))
    member = Member(
        name="network",
        architecture="linear",
        preprocessor=preprocessor,
        calibration=Calibration(threshold=(2.0,)),
    )
    manifest = Manifest(classes=("a", "b"), members=(member,))
    files = {member.graph_file: model.SerializeToString()}
    return Recognizer(store.publish_model("linear", manifest, files))


@pytest.mark.parametrize("oversampling", [1, 2])
def test_map_is_positive_only_at_the_scatterer_that_supports_the_class(empty_store, oversampling):
    weights = np.zeros((40, 40))
    weights[8:12, 26:30], weights[30:34, 6:10] = 2, -1
    preprocessor = ImagePreprocessor(rows=40, columns=40, clip=0, spacing_m=(0.2, 0.2))
    recognizer = build_recognizer(empty_store, preprocessor, weights)
    window = 1 + 8 * (weights != 0)
    window[18:22, 18:22] = 9  # a scatterer that the graph ignores
    pixels = np.kron(np.pad(window, 12, constant_values=1), np.ones((oversampling,) * 2))
    chip = Chip(pixels=np.float32(pixels), kind="magnitude", spacing_m=(0.2 / oversampling,) * 2)

    occlusion = compute_occlusion_map(recognizer, chip, "a")
    assert occlusion.chip.pixels.shape == (40 * oversampling,) * 2
    values = occlusion.log_odds_decrease[::oversampling, ::oversampling]
    assert weights.flat[values.argmax()] == 2
    assert weights.flat[values.argmin()] == -1
    assert np.abs(values[18:22, 18:22]).max() < 0.25 * values.max()
    opposite = compute_occlusion_map(recognizer, chip, "b")
    np.testing.assert_allclose(opposite.log_odds_decrease, -occlusion.log_odds_decrease, atol=1e-4)


def test_precomputed_profiles_of_an_older_model_are_explained_along_range(empty_store, tmp_path):
    weights = np.zeros(64)
    weights[40:43] = 1
    recognizer = build_recognizer(empty_store, ProfilePreprocessor(trained_on="profiles"), weights)
    pixels = np.ones((64, 5), np.float32)
    pixels[20:23] = pixels[40:43] = 9

    explanation = Explainer(recognizer).explain_target([Chip(pixels=pixels, kind="profiles")])
    [chip] = explanation.chips
    assert weights[chip.occlusion.log_odds_decrease[:, 0].argmax()] == 1
    assert not np.ptp(chip.occlusion.log_odds_decrease, axis=1).any()
    assert not chip.neighbours
    assert "stores no training chips" in explanation.missing_neighbours_cause
    assert explanation.describe_decision() == (
        "No label: the in-distribution score -2.00 is below the threshold 0."
    )
    save_explanation_figure([("$\\x \udcff", explanation)], path := tmp_path / "profiles.png")
    assert path.read_bytes().startswith(b"\x89PNG")
