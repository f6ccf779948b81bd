"""Named experiments: reproductions of the papers, and measurements of the default models.

Only `runner` and `cache` import torch.
"""

from rangeline.training.experiments.datasets import InputDatasets
from rangeline.training.experiments.experiment import Experiment, prepare_experiment
from rangeline.training.experiments.registry import EXPERIMENTS, find_experiment
from rangeline.training.experiments.report import build_results_table, write_experiment_report
from rangeline.training.experiments.results import RunResult
from rangeline.training.experiments.specs import ExperimentSpec, RunSpec

__all__ = [
    "EXPERIMENTS",
    "Experiment",
    "ExperimentSpec",
    "InputDatasets",
    "RunResult",
    "RunSpec",
    "build_results_table",
    "find_experiment",
    "prepare_experiment",
    "write_experiment_report",
]
