"""XCM: one branch convolves each range cell over time, and the other convolves entire profiles."""

from typing import override

import torch
from torch import Tensor, nn

from rangeline.shared.preprocessing import ProfilePreprocessor
from rangeline.training.architectures.baseline_settings import XcmSettings
from rangeline.training.networks.base import Network


class Xcm(Network):
    def __init__(
        self, settings: XcmSettings, preprocessor: ProfilePreprocessor, class_count: int
    ) -> None:
        super().__init__()
        _, range_cell_count = preprocessor.input_shape
        self.gain = range_cell_count**0.5  # Scales unit energy to unit variance.
        # The original's final ReLU in each branch is omitted: on one filter it often starts dead.
        self.by_cell = nn.Sequential(
            _build_temporal_convolution(1, settings), nn.Conv1d(settings.filters, 1, 1)
        )
        self.by_profile = nn.Sequential(
            _build_temporal_convolution(range_cell_count, settings),
            nn.Conv1d(settings.filters, 1, 1),
        )
        self.joined = _build_temporal_convolution(range_cell_count + 1, settings)
        self.head = nn.Linear(settings.filters, class_count)

    @override
    def extract_features(self, inputs: Tensor) -> Tensor:
        batch_size, length, range_cell_count = inputs.shape
        series = inputs.transpose(1, 2) * self.gain
        cell_features = self.by_cell(series.reshape(-1, 1, length)).reshape(
            batch_size, range_cell_count, length
        )
        feature_maps: Tensor = self.joined(
            torch.cat([cell_features, self.by_profile(series)], dim=1)
        )
        return feature_maps.mean(dim=2)


def _build_temporal_convolution(channels: int, settings: XcmSettings) -> nn.Module:
    """Return a length-preserving convolution and ReLU on shape (batch, `channels`, profile).

    Batch normalisation is omitted: with a long kernel, its statistics depend on the sequence
    length.
    """
    return nn.Sequential(
        nn.Conv1d(channels, settings.filters, 2 * settings.reach + 1, padding=settings.reach),
        nn.ReLU(inplace=True),
    )
