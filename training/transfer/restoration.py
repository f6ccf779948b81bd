"""Restores the PyTorch network of a stored member, and extends its head with new classes."""

from collections.abc import Sequence
from typing import Final

import safetensors.torch
import torch
from torch import Tensor, nn

from rangeline.shared.errors import ConflictError
from rangeline.shared.models.batching import iterate_batches_by_length
from rangeline.training.architectures import Architecture
from rangeline.training.data import Dataset
from rangeline.training.data.stored_chips import select_balanced_subset
from rangeline.training.networks.base import Network
from rangeline.training.trainer.optimization import build_network
from rangeline.training.transfer.parents import ParentMember

_BATCH_VALUE_COUNT: Final = 1 << 17
_MAX_IMPRINTING_CHIP_COUNT: Final = 500


def restore_network(parent: ParentMember) -> Network:
    """Return the network of `parent` with its stored weights, in evaluation mode."""
    network = build_network(parent.restore_architecture(), len(parent.model.manifest.classes))
    weights = safetensors.torch.load(parent.model.read_file(parent.member.weights_file))
    try:
        network.load_state_dict(weights)
    except RuntimeError:
        raise ConflictError(
            f"the weights of {parent.model.ref} do not fit this release's "
            f"{parent.member.architecture}, so it can be served and calibrated, but not trained "
            "further. Train it again with `rangeline train`."
        ) from None
    return network.eval()


def extend_head(
    network: Network, architecture: Architecture, old_classes: Sequence[str], data: Dataset
) -> Network:
    """Return a copy of `network`, which has logits for `old_classes`, with those of `data`.

    A new class's weights point from the mean features of all chips to those of its own (weight
    imprinting), with the mean norm of the other classes' weights.
    """
    classes = data.classes
    extended = build_network(architecture, len(classes))
    old_indices = [classes.index(label) for label in old_classes]
    weights = extended.state_dict()
    for key, tensor in network.state_dict().items():
        if tensor.shape == weights[key].shape:
            weights[key].copy_(tensor)
        else:  # The first axis has the classes, and then any other outputs.
            weights[key][[*old_indices, *range(len(classes), len(weights[key]))]] = tensor

    data = select_balanced_subset(data, _MAX_IMPRINTING_CHIP_COUNT)
    labels = torch.tensor(data.get_class_indices(classes))
    layer = _get_output_layer(extended)
    with torch.no_grad():
        features = _compute_head_inputs(extended.eval(), architecture, data)
        mean_features = features.mean(dim=0)
        weight_norm = layer.weight[old_indices].norm(dim=1).mean()
        mean_logit = layer(mean_features)[old_indices].mean()
        for index in set(range(len(classes))) - set(old_indices):
            direction = features[labels == index].mean(dim=0) - mean_features
            layer.weight[index] = weight_norm * nn.functional.normalize(direction, dim=0)
            layer.bias[index] = mean_logit - layer.weight[index] @ mean_features
    return extended


@torch.no_grad()
def add_logit_offset(network: Network, class_indices: Sequence[int], offset: float) -> None:
    """Add `offset` to the logits of `class_indices`, in place."""
    _get_output_layer(network).bias[[*class_indices]] += offset


def _get_output_layer(network: Network) -> nn.Linear:
    *_, layer = (module for module in network.head.modules() if isinstance(module, nn.Linear))
    return layer


def _compute_head_inputs(network: Network, architecture: Architecture, data: Dataset) -> Tensor:
    """Return the features of each chip of `data`, shape (chips, features)."""
    preprocessor = architecture.preprocessor
    inputs = [
        preprocessor.build_single_chip_input(preprocessor.preprocess_chip(example.chip))
        for example in data.examples
    ]
    order, features = [], []
    for batch, indices in iterate_batches_by_length(inputs, _BATCH_VALUE_COUNT):
        order += indices
        features.append(network.extract_features(torch.from_numpy(batch)))
    return torch.cat(features)[torch.tensor(order).argsort()]
