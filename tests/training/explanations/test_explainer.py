import numpy as np
import pytest

from rangeline.shared.chips import Chip
from rangeline.shared.models.recognizer import Recognizer
from rangeline.training.explanations import Explainer

CLUTTER = Chip(
    pixels=np.random.default_rng(0).rayleigh(size=(96, 96)).astype(np.float32), kind="magnitude"
)


@pytest.fixture(scope="module", params=["rlat", "sarnet"])
def explainer(request, sim_store):
    return Explainer(Recognizer(sim_store.open_model(request.param)))


def test_training_chip_is_its_own_nearest_neighbour(explainer, sim_train):
    example = sim_train.examples[100]
    explanation = explainer.explain_target([example.chip], threshold=-np.inf)
    nearest = explanation.chips[0].neighbours[0]
    assert (nearest.example.path.name, nearest.example.label) == (example.path.name, example.label)
    assert nearest.similarity == pytest.approx(1, abs=0.01)
    assert explanation.describe_decision().startswith(f"Labelled {example.label}:")


def test_target_score_withholds_the_label_of_clutter(explainer):
    explanation = explainer.explain_target([CLUTTER])
    score = explanation.recognition.in_distribution_score
    assert explanation.component_scores["target"] == pytest.approx(score)
    assert f"The target score ({score:+.2f}) withheld it: no dis" in explanation.describe_decision()


def test_vehicle_score_withholds_the_label_at_a_higher_threshold(explainer, sim_train):
    chips = [sim_train.examples[100].chip]
    score = explainer.explain_target(chips).recognition.in_distribution_score
    decision = explainer.explain_target(chips, score + 0.01).describe_decision()
    assert f"The vehicle score ({score:+.2f}) withheld it; the default threshold would" in decision


def test_target_score_of_some_chips_withholds_the_label_of_a_track(sim_store, sim_train):
    explainer = Explainer(Recognizer(sim_store.open_model("sarnet")))
    chips = [sim_train.examples[100].chip, CLUTTER]
    score = explainer.explain_target(chips).recognition.in_distribution_score
    decision = explainer.explain_target(chips, score + 0.01).describe_decision()
    assert "The target score withheld it: it is low for some chips" in decision


def test_track_is_explained_by_chips_within_the_history(explainer, sim_train):
    explanation = explainer.explain_target([example.chip for example in sim_train.examples[:40]])
    assert [chip.index for chip in explanation.chips] == [8, 24, 39]
