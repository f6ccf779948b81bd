"""The table of all architectures, and lookup by name."""

import re
from collections.abc import Mapping
from typing import Final

from rangeline.shared.errors import NotFoundError, suggest_choice
from rangeline.training.architectures.architecture import Architecture
from rangeline.training.architectures.baselines import BASELINES
from rangeline.training.architectures.cnns import CNNS
from rangeline.training.architectures.rlat import RLAT_VARIANTS
from rangeline.training.architectures.sarnet import SARNET

ARCHITECTURES: Final[Mapping[str, Architecture]] = {
    architecture.name: architecture for architecture in (*RLAT_VARIANTS, *BASELINES, SARNET, *CNNS)
}


def find_architecture(name: str) -> Architecture:
    """Return the architecture called `name`, or raise `NotFoundError`.

    Case and punctuation are ignored, so the paper's spelling `ShuffleNet-V2_0.5x` matches.
    """
    for architecture in ARCHITECTURES.values():
        if _normalize_name(architecture.name) == _normalize_name(name):
            return architecture
    raise NotFoundError(
        f"there is no architecture named {name!r}. {suggest_choice(name, ARCHITECTURES)} "
        "`rangeline architectures` lists them all."
    )


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.lower())
