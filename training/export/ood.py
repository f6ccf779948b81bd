"""Out-of-distribution (OOD) detection, as extra nodes in a network's ONNX graph.

The in-distribution score is the minimum of two scores. The nearest-neighbour score, 0.25 · max
softmax − d, detects vehicles of other types; d is the locally scaled distance from the whitened,
normalised embedding to its nearest prototype. The matched filter score detects clutter and noise,
for which embeddings are meaningless, by their lack of a bright centre.
"""

from typing import Final

import msgspec
import numpy as np

from rangeline.shared.chips import Floats
from rangeline.shared.models.recognizer import Graph
from rangeline.shared.preprocessing import Preprocessor
from rangeline.training.data import Dataset
from rangeline.training.data.augmentation import Augmenter
from rangeline.training.data.class_balance import shuffle_interleaving_classes
from rangeline.training.data.splits import VALIDATION_AUGMENTATION
from rangeline.training.export.graph_extender import GraphExtender
from rangeline.training.export.prototypes import Prototypes, fit_prototypes
from rangeline.training.recipes import Augmentation

_MAX_REFERENCE_COUNT: Final = 6144
"""This bounds the nearest-neighbour search to about 0.6M MACs per chip."""
_CONFIDENCE_WEIGHT: Final = 0.25
"""Weight of the maximum softmax probability, relative to a distance between unit vectors."""
_IMAGE_SLOPE: Final = 20.0
"""Gain of the matched filter, so that a missing target outweighs any nearest-neighbour score."""
_PROFILE_SLOPE: Final = 60.0
"""The gain for profiles is higher, because their clutter response is near the weakest target's."""
_MIN_MATCHED_FILTER_SCORE: Final = -1.5
"""Just below any nearest-neighbour score, so that one occluded chip does not dominate a track."""


def append_ood_score(
    graph: bytes, preprocessor: Preprocessor, reference_data: Dataset, augmentation: Augmentation
) -> bytes:
    """Return `graph` with an added output `familiarity`, the in-distribution score, shape (batch,).

    It is the minimum of the added outputs `familiarity_target` and `familiarity_vehicle`.
    `graph` must have the outputs `logits` and `features`. The score is fitted to `reference_data`,
    and to the viewing conditions of `augmentation`, which the network was trained with.
    """
    rng = np.random.default_rng(0)
    chip_labels = np.array(reference_data.get_class_indices(reference_data.classes))
    order = shuffle_interleaving_classes(chip_labels, rng)
    examples = [reference_data.examples[index] for index in order[:_MAX_REFERENCE_COUNT]]
    # Noise and occlusion are left out: a degraded chip of any vehicle would match their views.
    conditions = msgspec.structs.replace(
        VALIDATION_AUGMENTATION,
        depression=augmentation.depression,
        ground_db=augmentation.ground_db,
        mirror=augmentation.mirror,
        turn_deg=augmentation.turn_deg,
    )
    # Unmodified chips are the best references, so augmented ones only fill the remaining capacity.
    chips = [preprocessor.preprocess_chip(example.chip) for example in examples]
    chips += Augmenter(examples, preprocessor, conditions).sample_inputs(rng)
    inputs = [preprocessor.build_single_chip_input(chip) for chip in chips[:_MAX_REFERENCE_COUNT]]
    source_indices = np.arange(len(inputs)) % len(examples)

    extender = GraphExtender(graph)
    has_chip_axis = extender.get_output_rank("features") == 3
    prototypes = fit_prototypes(
        Graph(graph).compute_outputs(inputs, ["features"]),
        chip_labels[order[source_indices]],
        source_indices,
        subtract_mean=not has_chip_axis,
    )
    distance = _add_prototype_distance(extender, prototypes)
    if has_chip_axis:
        distance = extender.add_reduction("ReduceMean", distance)
    confidence = extender.add_reduction("ReduceMax", extender.add_node("Softmax", "logits", axis=1))
    confidence = extender.add_node("Mul", confidence, np.array(_CONFIDENCE_WEIGHT))
    nearest_neighbour_score = extender.add_node("Sub", confidence, distance)
    matched_filter_score = _add_matched_filter_score(extender, preprocessor, inputs)
    return extender.serialize_with_scores(
        familiarity=extender.add_node("Min", nearest_neighbour_score, matched_filter_score),
        familiarity_target=matched_filter_score,
        familiarity_vehicle=nearest_neighbour_score,
    )


def _add_prototype_distance(extender: GraphExtender, prototypes: Prototypes) -> str:
    """Add the nodes for the distance from `features` to the nearest prototype; return its name."""
    whitened = extender.add_affine_map("features", prototypes.whitening, prototypes.offset)
    embedding = extender.add_node("LpNormalization", whitened, axis=-1)
    # For unit vectors, |x − e|² = 2 − 2 x·e, so one product gives all mean squared distances.
    scales = 2 / prototypes.local_scales
    squared_distances = extender.add_affine_map(embedding, -scales * prototypes.centres.T, scales)
    min_squared_distance = extender.add_reduction("ReduceMin", squared_distances, axis=-1)
    return extender.add_node("Sqrt", extender.add_node("Abs", min_squared_distance))


def _add_matched_filter_score(
    extender: GraphExtender, preprocessor: Preprocessor, inputs: list[Floats]
) -> str:
    """Fit a matched filter to `inputs`, add its nodes, and return the name of its score."""
    filter_input = extender.input_name
    if preprocessor.input_kind == "sequence":
        # In cross-range bands a shadow alone would pass the filter, so negative values are clipped.
        if preprocessor.profiles_per_step > 1:
            filter_input = extender.add_node("Relu", filter_input)
            inputs = [np.maximum(sample, 0) for sample in inputs]
        filter_input, slope = extender.add_reduction("ReduceMean", filter_input), _PROFILE_SLOPE
    else:
        filter_input, slope = extender.add_node("Flatten", filter_input), _IMAGE_SLOPE
    samples = np.array([sample.mean(axis=0).ravel() for sample in inputs])
    template, offset = _fit_matched_filter(samples, slope)
    response = extender.add_node("Add", extender.add_node("MatMul", filter_input, template), offset)
    return extender.add_node("Max", response, np.array(_MIN_MATCHED_FILTER_SCORE))


def _fit_matched_filter(filter_inputs: Floats, slope: float) -> tuple[Floats, Floats]:
    """Return the weights and bias of a filter matched to the mean row of `filter_inputs`.

    The weights sum to zero, so uniform clutter has a response near zero. The bias puts the score of
    nearly every training target above any nearest-neighbour score.
    """
    template = filter_inputs.mean(axis=0) - filter_inputs.mean()
    template /= template @ template + np.float32(1e-20)
    weakest_response = np.quantile(filter_inputs @ template, 0.005)
    cutoff = weakest_response - 0.1 * abs(weakest_response)
    return slope * template, np.array(1 - slope * cutoff)
