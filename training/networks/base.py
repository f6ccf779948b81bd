"""The interface that makes training and export independent of the architecture."""

from abc import ABC, abstractmethod

from torch import Tensor, nn


class Network(nn.Module, ABC):
    """A classifier that maps its input to logits of shape (batch, class).

    The input has shape (batch, profile, range), with a variable profile count, or (batch, 1, rows,
    columns).
    """

    head: nn.Module
    """The layer that maps features to logits."""

    @abstractmethod
    def extract_features(self, inputs: Tensor) -> Tensor:
        """Return the input of `head`, shape (batch, feature)."""

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.head(self.extract_features(inputs))
        return logits

    def compute_outputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the exported outputs: logits, and the features for the in-distribution score."""
        features = self.extract_features(inputs)
        return self.head(features), features
