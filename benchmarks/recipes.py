"""Validation accuracy of each family's default recipe after a few epochs.

    python benchmarks/recipes.py DIRECTORY EPOCHS [ARCHITECTURE...]

Without names it takes the smallest network of each family. Accuracy is from single chips that
are held out of DIRECTORY, both unmodified and augmented.
"""

import sys
from pathlib import Path

from rangeline.training.architectures import ARCHITECTURES, find_architecture
from rangeline.training.data import load_dataset
from rangeline.training.trainer import fit_network


def main(directory: str, epochs: str, *names: str) -> None:
    largest_first = sorted(
        ARCHITECTURES.values(), key=lambda architecture: -(architecture.paper_parameters or 0)
    )
    smallest = {architecture.family: architecture for architecture in largest_first}
    data = load_dataset(Path(directory))
    for architecture in map(find_architecture, names) if names else reversed(smallest.values()):
        fitted = fit_network(architecture.apply_recipe_overrides({"epochs": int(epochs)}), data)
        accuracy, seconds = fitted.validation_accuracy, fitted.cpu_seconds
        print(f"{architecture.name:22}{accuracy:7.1%}{seconds:7.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
