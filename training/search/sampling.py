"""Samples the next trial: first the network, then the recipe if the network is within budget."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

import numpy as np
import optuna

from rangeline.shared.errors import InvalidInputError
from rangeline.training.architectures import Architecture
from rangeline.training.data import Dataset
from rangeline.training.search.config import SearchConfig
from rangeline.training.search.cost_estimation import (
    adapt_to_dataset,
    compute_constraint_values,
    estimate_inference_cost,
)
from rangeline.training.search.records import InferenceCost, TrialRecord
from rangeline.training.search.space import (
    CONDITIONAL_PARAMETERS,
    CategoricalDimension,
    Dimension,
    apply_parameters,
    get_parameter_value,
)
from rangeline.training.search.storage import SharedStudy

_STARTUP_TRIAL_COUNT: Final = 4
"""Random trials before TPE starts. Optuna's default of 10 would be most of a short search, and
most random recipes do not converge."""
_DUPLICATE_REASON: Final = "it repeats an earlier trial."
"""Stored in studies, and compared when a search resumes."""


@dataclass(frozen=True, kw_only=True, slots=True)
class SampledTrial:
    """A running trial that is ready to train."""

    optuna_trial: optuna.Trial
    architecture: Architecture
    cost: InferenceCost


def sample_trial(
    study: SharedStudy, config: SearchConfig, data: Dataset
) -> SampledTrial | TrialRecord:
    """Start the next trial of `study`. The caller must hold the study's `trials` lock.

    Return a candidate to train, or a `discarded` record if the sampled network is invalid, exceeds
    the budget or duplicates another trial.
    """
    finished_trials, running_trials = study.get_finished_trials(), study.get_running_trials()
    if not running_trials:
        _enqueue_baseline_trial(study, config, finished_trials)
    trial_index = len(finished_trials) + len(running_trials)
    study.optuna_study.sampler = _create_sampler(config, trial_index, finished_trials)
    optuna_trial = study.optuna_study.ask()

    def build_discarded_record(reason: str, cost: InferenceCost | None = None) -> TrialRecord:
        return TrialRecord(
            number=optuna_trial.number,
            state="discarded",
            parameters=optuna_trial.params,
            price=cost,
            reason=reason,
        )

    _sample_parameters(optuna_trial, config.space.network)
    architecture = adapt_to_dataset(apply_parameters(config.base, optuna_trial.params), data)
    try:
        cost = estimate_inference_cost(architecture, config.accelerator, len(data.classes))
    except InvalidInputError as error:  # For example, the layer sizes do not fit the input shape.
        return build_discarded_record(str(error))
    budget = config.request.budget
    for name, value in compute_constraint_values(cost, budget).items():
        optuna_trial.set_constraint(name, value)  # Steers the sampler towards feasible networks.
    for name, value in optuna_trial.constraints.items():
        if value > 0:
            estimated, limit = getattr(cost, name), getattr(budget, name)
            reason = f"{name} is {estimated:.3g}, which exceeds the budget of {limit:g}."
            return build_discarded_record(reason, cost)

    _sample_parameters(optuna_trial, config.space.training)
    used_parameters = [trial.parameters for trial in finished_trials if trial.is_trained]
    used_parameters += [trial.params for trial in running_trials]
    if optuna_trial.params in used_parameters:
        return build_discarded_record(_DUPLICATE_REASON, cost)
    architecture = apply_parameters(config.base, optuna_trial.params)
    return SampledTrial(optuna_trial=optuna_trial, architecture=architecture, cost=cost)


def _enqueue_baseline_trial(
    study: SharedStudy, config: SearchConfig, finished_trials: list[TrialRecord]
) -> None:
    """Enqueue the values of `config.base`, unless a trial has a recipe or is already enqueued.

    The first trial gets the base network and recipe. If that network exceeds the budget, only the
    recipe is enqueued, so the first feasible network is trained with it.
    """
    recipe_names = config.space.training.keys()
    if any(trial.parameters.keys() & recipe_names for trial in finished_trials):
        return
    if study.optuna_study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.WAITING]):
        return
    dimensions = config.space.training if finished_trials else config.space.dimensions
    study.optuna_study.enqueue_trial(
        {
            name: dimension.find_nearest(get_parameter_value(config.base, name))
            for name, dimension in dimensions.items()
        }
    )


def _create_sampler(
    config: SearchConfig, trial_index: int, finished_trials: list[TrialRecord]
) -> optuna.samplers.BaseSampler:
    """Return a TPE sampler for one trial, or a random sampler if the last trial was a duplicate.

    The seed depends on `trial_index`, so a search is reproducible and workers sample differently.
    """
    seed = int(np.random.default_rng([config.base.recipe.seed, trial_index]).integers(2**32))
    if finished_trials and finished_trials[-1].reason == _DUPLICATE_REASON:
        return optuna.samplers.RandomSampler(seed)
    trained_count = sum(trial.is_trained for trial in finished_trials)
    with warnings.catch_warnings(action="ignore"):  # Optuna warns that `group` is experimental.
        return optuna.samplers.TPESampler(
            seed=seed,
            n_startup_trials=_STARTUP_TRIAL_COUNT,
            multivariate=True,
            group=True,
            # Size the "good" group by trained trials only. With hundreds of discarded trials in
            # the total, it would include every trained trial.
            gamma=lambda total_count: min(math.ceil(0.15 * (trained_count or total_count)), 25),
        )


def _sample_parameters(trial: optuna.Trial, dimensions: Mapping[str, Dimension]) -> None:
    """Add a value for each of `dimensions` to `trial.params`, except inactive conditional ones."""
    for name, dimension in dimensions.items():
        if name in CONDITIONAL_PARAMETERS and not trial.params[CONDITIONAL_PARAMETERS[name]]:
            continue
        if isinstance(dimension, CategoricalDimension):
            trial.suggest_categorical(name, dimension.values)
        elif isinstance(dimension.low, int):
            trial.suggest_int(name, dimension.low, int(dimension.high), log=dimension.log)
        else:
            low, high, step = dimension.low, dimension.high, dimension.step
            trial.suggest_float(name, low, high, step=step, log=dimension.log)
