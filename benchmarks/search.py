"""The gain from a search on real chips: docs/results.md#search gives the figures.

    python benchmarks/search.py recipe  TRAIN TEST   # against the paper's hand-tuned recipe
    python benchmarks/search.py pruning TRAIN TEST   # the same search without pruning
    python benchmarks/search.py sizes   TRAIN TEST   # a tenth of ResNet-18's energy
    python benchmarks/search.py resnet18 TRAIN TEST  # the baseline for `sizes`

Test chips score only the finished models. Run again with the same RANGELINE_HOME, it resumes.
"""

import argparse
import time
from itertools import accumulate
from pathlib import Path

from rangeline.costmodel import PRESETS, estimate, preset
from rangeline.shared.models import ModelStore
from rangeline.shared.settings import Settings
from rangeline.training.architectures import find_architecture
from rangeline.training.data import load_dataset
from rangeline.training.evaluation.evaluate import evaluate_model
from rangeline.training.requests import Budget, SearchRequest, TrainingRequest
from rangeline.training.search.records import SearchCallback
from rangeline.training.search.runner import run_search
from rangeline.training.search.space import apply_parameters
from rangeline.training.search.storage import StudyStorage
from rangeline.training.tracing import trace_architecture
from rangeline.training.trainer import train_model

SHUFFLENET = "shufflenet-v2-0.5x"
HAND_TUNED = {
    "batch_size": 4,
    "optimizer": "adam",
    "learning_rate": 3e-4,
    "schedule": "warm_restarts",
    "weight_decay": 0.0,
    "warmup": 0.0,
}
# On a CPU a batch of one takes ten times as long as a batch of 32.
BATCH_SIZE_SPACE = {"batch_size": {"low": 16, "high": 128}}


class ConsoleCallback(SearchCallback):
    def on_trial_ended(self, trial):
        if trial.is_trained:
            print(trial.format_status(), f"{trial.cpu_seconds:.0f} s", trial.parameters, flush=True)


class SearchBenchmark:
    def __init__(self, options):
        self.options, self.settings = options, Settings.from_environment()
        self.store = ModelStore(self.settings.models_directory)
        self.base_recipe = {"epochs": options.epochs, "refit": 0.0, "seed": options.seed}

    def train_model(self, architecture, name, recipe):
        request = TrainingRequest(
            architecture=architecture,
            data=str(self.options.train),
            name=name,
            recipe=self.base_recipe | recipe,
        )
        run_directory = (
            self.settings.runs_directory / f"{name}-{self.options.epochs}-{self.options.seed}"
        )
        return train_model(request, self.store, run_directory=run_directory)

    def run_search(self, architecture, name, space=None, **fields):
        request = SearchRequest(
            architecture=architecture,
            data=str(self.options.train),
            name=name,
            recipe=self.base_recipe,
            trials=self.options.trials,
            space=BATCH_SIZE_SPACE | (space or {}),
            **fields,
        )
        result = run_search(request, StudyStorage(self.settings), self.store, ConsoleCallback())
        findings = result.summary
        print(f"{name}: {findings.trials} in {findings.cpu_seconds:.0f} CPU s; {findings.stored}")
        return result

    def print_accuracy(self, model):
        chips = load_dataset(self.options.test, purpose="test")
        accuracy = evaluate_model(model, chips, lengths=[1]).accuracy[1]
        print(f"{model.ref}: test accuracy {accuracy:.2%}, error {1 - accuracy:.2%}", flush=True)


def compare_recipes(benchmark):
    benchmark.print_accuracy(benchmark.run_search(SHUFFLENET, "pruned").model)
    benchmark.print_accuracy(benchmark.train_model(SHUFFLENET, "hand-tuned", HAND_TUNED))


def compare_pruning(benchmark):
    for name in "unpruned", "pruned":
        trials = benchmark.run_search(SHUFFLENET, name, prune=name == "pruned").trials
        best = 0
        for trial, cpu_seconds in zip(
            trials, accumulate(t.cpu_seconds for t in trials), strict=True
        ):
            if trial.state == "complete" and trial.accuracy > best:
                best = trial.accuracy
                print(f"{name}: validation {best:.2%} after {cpu_seconds:.0f} CPU s")


def search_sizes(benchmark):
    accelerator = benchmark.options.accelerator
    budget = Budget(energy_mj=estimate_energy_mj(find_architecture("resnet18"), accelerator) / 10)
    result = benchmark.run_search(
        benchmark.options.start,
        f"sized-{accelerator}",
        {"blocks": {"high": blocks}} if (blocks := benchmark.options.max_blocks) else None,
        search_architecture=True,
        accelerator={"base": accelerator},
        budget=budget,
    )
    selected = apply_parameters(result.config.base, result.summary.stored.parameters)
    for name in PRESETS:
        selected_mj, reference_mj = (
            estimate_energy_mj(selected, name),
            estimate_energy_mj(find_architecture("resnet18"), name),
        )
        print(f"{name}: {selected_mj:.3g} mJ, against ResNet-18's {reference_mj:.3g}")
    benchmark.print_accuracy(result.model)


def estimate_energy_mj(architecture, accelerator):
    return estimate(trace_architecture(architecture), preset(accelerator)).energy_mj


def train_reference(benchmark):
    benchmark.print_accuracy(benchmark.train_model("resnet18", "resnet18", {}))


if __name__ == "__main__":
    experiments = {
        "recipe": compare_recipes,
        "pruning": compare_pruning,
        "sizes": search_sizes,
        "resnet18": train_reference,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--accelerator", choices=PRESETS, default="coral-usb")
    parser.add_argument("--start", default="resnet18", help="the family that `sizes` searches")
    parser.add_argument("--max-blocks", type=int, help="in each stage of a ResNet")
    options = parser.parse_args()
    experiments[options.experiment](SearchBenchmark(options))
    print(f"{time.process_time():.0f} CPU s in all")
