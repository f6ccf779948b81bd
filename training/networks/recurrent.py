"""LSTM and GRU classifiers over the sequence of profiles."""

from typing import override

from torch import Tensor, nn

from rangeline.shared.preprocessing import ProfilePreprocessor
from rangeline.training.architectures.baseline_settings import RecurrentSettings
from rangeline.training.networks.base import Network


class RecurrentNetwork(Network):
    def __init__(
        self, settings: RecurrentSettings, preprocessor: ProfilePreprocessor, class_count: int
    ) -> None:
        super().__init__()
        _, range_cell_count = preprocessor.input_shape
        layer_type = nn.LSTM if settings.cell == "lstm" else nn.GRU
        # Scales unit energy to unit variance; smaller inputs barely affect the gates.
        self.gain = range_cell_count**0.5
        self.layers = layer_type(range_cell_count, settings.width, settings.depth, batch_first=True)
        self.norm = nn.LayerNorm(settings.width)
        self.head = nn.Linear(settings.width, class_count)

    @override
    def extract_features(self, inputs: Tensor) -> Tensor:
        states, _ = self.layers(inputs * self.gain)
        normalised: Tensor = self.norm(states)
        return normalised.mean(dim=1)
