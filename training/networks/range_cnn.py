"""The 1D-CNN: convolutions along each profile's range, averaged over the sequence."""

import math
from typing import override

from torch import Tensor, nn

from rangeline.shared.preprocessing import ProfilePreprocessor
from rangeline.training.architectures.baseline_settings import RangeCnnSettings
from rangeline.training.networks.base import Network


class RangeCnn(Network):
    def __init__(
        self, settings: RangeCnnSettings, preprocessor: ProfilePreprocessor, class_count: int
    ) -> None:
        super().__init__()
        channels, (_, range_cell_count) = 1, preprocessor.input_shape
        self.stages = nn.Sequential()
        for stage, filters in enumerate(settings.filters):
            padding = max(3 - stage, 1)
            self.stages.extend(
                [
                    nn.Conv1d(channels, filters, 2 * padding + 1, 2, padding, bias=False),
                    nn.BatchNorm1d(filters),
                    nn.ReLU(inplace=True),
                ]
            )
            channels, range_cell_count = filters, math.ceil(range_cell_count / 2)
        self.dense = nn.Sequential(
            nn.Linear(channels * range_cell_count, settings.hidden_units), nn.ReLU()
        )
        self.head = nn.Linear(settings.hidden_units, class_count)

    @override
    def extract_features(self, inputs: Tensor) -> Tensor:
        batch_size, length, range_cell_count = inputs.shape
        feature_maps = self.stages(inputs.reshape(-1, 1, range_cell_count))
        per_profile: Tensor = self.dense(feature_maps.flatten(1))
        return per_profile.reshape(batch_size, length, per_profile.shape[1]).mean(dim=1)
