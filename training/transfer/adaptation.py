"""`adapt`: self-training on unlabelled chips from new conditions."""

import math
from dataclasses import replace
from typing import Final

import numpy as np

from rangeline.shared.chips import Floats
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.models.recognizer import Graph
from rangeline.shared.preprocessing import Preprocessor
from rangeline.training.data import Dataset
from rangeline.training.data.stored_chips import MAX_STORED_CHIP_COUNT, select_balanced_subset
from rangeline.training.export.onnx_export import export_graph
from rangeline.training.requests import AdaptationRequest
from rangeline.training.transfer.continuation import MemberTrainer
from rangeline.training.transfer.new_chips import has_target
from rangeline.training.transfer.parents import ParentMember
from rangeline.training.transfer.pseudo_labels import PseudoLabeller, compute_min_similarity

_ROUNDS: Final = ((0.5, 0.08), (0.8, 0.2), (1.0, 0.3), (1.0, 0.3))
"""The `fraction` and `min_margin` of each round's `PseudoLabeller.select_labels`."""
_MIN_CHIP_COUNT: Final = 20
_SIMILARITY_CHIP_COUNT: Final = 1000


def adapt_member(trainer: MemberTrainer, data: Dataset, request: AdaptationRequest) -> Dataset:
    """Train the member on its own predictions for `data`, and return the last round's chips."""
    data = _select_candidates(trainer, data)
    preprocessor = trainer.architecture.preprocessor
    inputs = _build_inputs(preprocessor, data)
    labeller = _build_labeller(trainer.parent, trainer.replay_data, inputs)
    for round_number, (fraction, min_margin) in enumerate(_ROUNDS, 1):
        graph = Graph(export_graph(trainer.network, preprocessor.input_shape))
        logits = graph.compute_outputs(inputs, ["logits"])
        indices, labels = labeller.select_labels(logits, fraction, min_margin)
        if not len(indices):
            raise InvalidInputError(
                f"{trainer.parent.model.ref} recognises no chip in {data.root} with enough "
                "confidence to adapt to it. Label a few chips, and use `finetune`."
            )
        examples = (
            replace(data.examples[index], label=trainer.classes[label], is_model_labelled=True)
            for index, label in zip(indices, labels, strict=True)
        )
        selected_data = replace(data, examples=tuple(examples))
        trainer.train_on_chips(
            selected_data,
            stage=f"adapting {round_number}/{len(_ROUNDS)}",
            step_count=math.ceil(request.steps / len(_ROUNDS)),
            seed=request.seed,
        )
    return selected_data


def _build_labeller(
    parent: ParentMember, replay_data: Dataset, inputs: list[Floats]
) -> PseudoLabeller:
    """Return the labeller of `inputs`, from the features and scores of the parent's graph."""
    graph = Graph(parent.model.read_file(parent.member.graph_file))
    replay_data = select_balanced_subset(replay_data, _SIMILARITY_CHIP_COUNT)
    replay_inputs = _build_inputs(parent.member.preprocessor, replay_data)
    min_similarity = compute_min_similarity(
        graph.compute_outputs(replay_inputs, ["features"]),
        np.array(replay_data.get_class_indices(replay_data.classes)),
    )
    outputs = graph.compute_outputs(inputs, ["familiarity", "features"])
    calibration = parent.member.calibration
    threshold = calibration.threshold[0] if calibration.threshold else 0.0
    scores = (outputs[:, 0] - threshold) / calibration.familiarity_scale
    return PseudoLabeller(outputs[:, 1:], scores, min_similarity)


def _build_inputs(preprocessor: Preprocessor, data: Dataset) -> list[Floats]:
    return [
        preprocessor.build_single_chip_input(preprocessor.preprocess_chip(example.chip))
        for example in data.examples
    ]


def _select_candidates(trainer: MemberTrainer, data: Dataset) -> Dataset:
    """Return a bounded subset of the chips that have a target and no label from the user."""
    labelled_fingerprints = {
        example.fingerprint
        for example in trainer.replay_data.examples
        if not example.is_model_labelled
    }
    target_examples = [example for example in data.examples if has_target(example.chip)]
    examples = [
        example for example in target_examples if example.fingerprint not in labelled_fingerprints
    ]
    if len(examples) < _MIN_CHIP_COUNT:
        raise InvalidInputError(
            f"{data.root} holds {len(examples):,} usable chips, but adaptation needs at least "
            f"{_MIN_CHIP_COUNT} ({len(data.examples) - len(target_examples):,} hold only clutter, "
            f"and {len(target_examples) - len(examples):,} are in the model's training set). "
            "Provide more chips from the new conditions, centred on vehicles."
        )
    return select_balanced_subset(replace(data, examples=tuple(examples)), MAX_STORED_CHIP_COUNT)
