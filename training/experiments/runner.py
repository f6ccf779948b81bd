"""Trains and evaluates one run of an experiment, with a cache of models and results."""

import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from rangeline.costmodel import model_layers
from rangeline.shared.errors import RangelineError, UnavailableError
from rangeline.shared.files import write_atomically
from rangeline.shared.models import ModelStore, StoredModel
from rangeline.training.evaluation.confidence_intervals import estimate_accuracy
from rangeline.training.evaluation.evaluate import evaluate_model
from rangeline.training.experiments.cache import ExperimentCache, compute_cache_key
from rangeline.training.experiments.datasets import exclude_classes
from rangeline.training.experiments.experiment import Experiment
from rangeline.training.experiments.results import RunResult
from rangeline.training.experiments.specs import RunContext, RunSpec
from rangeline.training.requests import ProgressCallback, ignore_progress


def execute_run(
    run: RunSpec,
    experiment: Experiment,
    cache_directory: Path,
    on_progress: ProgressCallback = ignore_progress,
) -> RunResult:
    """Train and evaluate `run`. A failure of this run alone is returned in `RunResult.error`.

    `cache_directory` stores checkpoints, models and results under a digest of the network, recipe
    and data. An interrupted run therefore resumes, and experiments that share a run train it once.
    """
    cache = ExperimentCache(cache_directory, on_progress)
    try:
        if not (measure := experiment.spec.measure):
            return _execute_reproduction_run(run, experiment, cache)
        context = _build_run_context(run, experiment, cache)
        return _add_model_statistics(RunResult(figures=dict(measure(context))), context.model)
    except UnavailableError:  # A full disk would fail every remaining run after its training.
        raise
    except RangelineError as error:  # One diverging network must not abort the other runs.
        return RunResult(error=str(error))


def _execute_reproduction_run(
    run: RunSpec, experiment: Experiment, cache: ExperimentCache
) -> RunResult:
    """Return the cached result of `run`, or train it and measure its accuracy on each test set.

    The model is not cached, because the image networks' weights total tens of gigabytes.
    """
    architecture = experiment.resolve_architecture(run)
    key = compute_cache_key(architecture, experiment.training_set, *experiment.test_sets.values())
    run_directory, result_path = cache.directory / key, cache.directory / f"{key}.json"
    with cache.lock_entry(key):
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(result_path.read_bytes(), type=RunResult)
        store = ModelStore(run_directory / "models")
        model = cache.train_model(architecture, experiment.training_set, key, store)
        length = architecture.preprocessor.input_shape[0]  # The sequence length, or 1 for an image.
        accuracy = {
            name: estimate_accuracy(
                evaluate_model(model, data, experiment.protocol, [length]).results[length], length
            )
            for name, data in experiment.test_sets.items()
        }
        result = RunResult(accuracy=accuracy, macs=model_layers(model).macs)
        result = _add_model_statistics(result, model)
        write_atomically(result_path, msgspec.json.encode(result))
        shutil.rmtree(run_directory, ignore_errors=True)
    return result


def _build_run_context(run: RunSpec, experiment: Experiment, cache: ExperimentCache) -> RunContext:
    """Load or train the model of `run`, without its held-out classes."""
    members = [
        member.apply_recipe_overrides(experiment.overrides)
        for member in (run.architecture, *run.other_members)
    ]
    data = exclude_classes(experiment.training_set, *run.held_out_classes)
    model = cache.load_or_train_model(members, data)
    options = {"seed": members[0].recipe.seed}
    options |= {"steps": experiment.step_count} if experiment.step_count else {}
    return RunContext(
        run=run,
        model=model,
        training_set=experiment.training_set,
        test_sets=experiment.test_sets,
        adaptation_set=experiment.adaptation_set,
        adapt_model=partial(cache.load_or_adapt_model, model, options),
        finetune_model=partial(cache.load_or_finetune_model, model, options),
    )


def _add_model_statistics(result: RunResult, model: StoredModel) -> RunResult:
    """Return `result` with the parameter count and training CPU time of `model`."""
    return msgspec.structs.replace(
        result,
        n_parameters=sum(member.n_parameters for member in model.manifest.members),
        cpu_seconds=model.manifest.provenance.cpu_seconds,
    )
