"""The temporal convolutional network: causal, dilated convolutions along the sequence."""

from typing import override

from torch import Tensor, nn

from rangeline.shared.preprocessing import ProfilePreprocessor
from rangeline.training.architectures.baseline_settings import TcnSettings
from rangeline.training.networks.base import Network


class TemporalBlock(nn.Module):
    """A causal residual block on shape (batch, channel, profile)."""

    def __init__(self, channels: int, width: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.convolutions = nn.Sequential()
        for in_channels in (channels, width):
            self.convolutions.extend(
                [
                    nn.ZeroPad1d((2 * dilation, 0)),
                    nn.Conv1d(in_channels, width, 3, dilation=dilation),
                    nn.ReLU(),
                    nn.Dropout(dropout),
                ]
            )
        self.shortcut = nn.Identity() if channels == width else nn.Conv1d(channels, width, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        summed: Tensor = self.convolutions(inputs) + self.shortcut(inputs)
        return summed.relu()


class Tcn(Network):
    def __init__(
        self, settings: TcnSettings, preprocessor: ProfilePreprocessor, class_count: int
    ) -> None:
        super().__init__()
        _, range_cell_count = preprocessor.input_shape
        self.gain = range_cell_count**0.5  # Scales unit energy to unit variance.
        self.blocks = nn.Sequential()
        for level in range(settings.depth):
            channels = settings.width if level else range_cell_count
            self.blocks.append(TemporalBlock(channels, settings.width, 2**level, settings.dropout))
        self.head = nn.Linear(settings.width, class_count)

    @override
    def extract_features(self, inputs: Tensor) -> Tensor:
        feature_maps: Tensor = self.blocks(inputs.transpose(1, 2) * self.gain)
        return feature_maps.mean(dim=2)
