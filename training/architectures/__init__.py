"""The registry of architectures. Listing them imports no torch; building a network does."""

from rangeline.training.architectures.architecture import Architecture
from rangeline.training.architectures.published_accuracies import PAPER_ACCURACY
from rangeline.training.architectures.registry import ARCHITECTURES, find_architecture
from rangeline.training.architectures.rlat import Position, RlatSettings
from rangeline.training.architectures.sarnet import SarnetSettings

__all__ = [
    "ARCHITECTURES",
    "PAPER_ACCURACY",
    "Architecture",
    "Position",
    "RlatSettings",
    "SarnetSettings",
    "find_architecture",
]
