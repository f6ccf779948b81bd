"""Runs trials until a study has the requested number, then publishes the selected trial's model."""

import dataclasses
import math
import shutil
import time
from contextlib import ExitStack
from typing import Final

import optuna
from msgspec.structs import replace

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.files import translate_write_errors
from rangeline.shared.models import ModelStore, StoredModel
from rangeline.training import trainer
from rangeline.training.data import Dataset
from rangeline.training.evaluation.class_metrics import read_class_metrics
from rangeline.training.export.publishing import find_published_model
from rangeline.training.requests import Progress, SearchRequest
from rangeline.training.search.config import SearchConfig, build_search_config
from rangeline.training.search.pareto import find_pareto_trials
from rangeline.training.search.records import (
    SearchCallback,
    SearchSummary,
    TrialRecord,
    count_trials_by_state,
)
from rangeline.training.search.result import SearchResult
from rangeline.training.search.sampling import SampledTrial, sample_trial
from rangeline.training.search.space import apply_parameters
from rangeline.training.search.storage import RETRY_OF_ATTRIBUTE, SharedStudy, StudyStorage

MAX_CONSECUTIVE_DISCARDS: Final = 200
_POLL_INTERVAL_S: Final = 0.5


def run_search(
    request: SearchRequest,
    studies: StudyStorage,
    store: ModelStore,
    callback: SearchCallback | None = None,
) -> SearchResult:
    """Run the search `request` and publish the selected trial's model to `store`.

    A repeated call resumes the same study, or extends it if `request.trials` is larger.
    """
    callback = callback or SearchCallback()
    with studies.translate_errors():
        config = build_search_config(request)
        data = trainer.load_training_data(request, callback.on_progress)
        study_name = config.get_study_name(data.fingerprint)
        study = studies.open_study(study_name, has_cost=bool(request.front))
        callback.on_study_opened(study.name)
        runner = _TrialRunner(config, data, study, callback)
        try:
            runner.run_trials()
        except BaseException:  # Usually KeyboardInterrupt.
            study.close_orphaned_trials()
            raise
        with study.acquire_lock("model"):
            trials = study.get_finished_trials()
            front = find_pareto_trials(trials, config.cost_metric)
            selected_trial = _select_trial_to_publish(request, trials, front)
            model = runner.publish_trial(selected_trial, store)
        importances = study.compute_importances()
    summary = SearchSummary(
        study=study.name,
        accelerator=config.accelerator.name,
        trials=count_trials_by_state(trials),
        cpu_seconds=round(sum(trial.cpu_seconds for trial in trials), 1),
        stored=selected_trial,
        measure=config.cost_metric,
        front=tuple(front),
        class_metrics=read_class_metrics(model),
    )
    return SearchResult(
        config=config, model=model, summary=summary, trials=trials, importances=importances
    )


def _create_pruner(epochs: int) -> optuna.pruners.BasePruner:
    """Return a successive-halving pruner that retains the best third at 1/9 and 1/3 of `epochs`."""
    return optuna.pruners.SuccessiveHalvingPruner(math.ceil(epochs / 9), reduction_factor=3)


class _TrialRunner:
    """Samples and trains trials in this process, for a study that other processes may share."""

    def __init__(
        self, config: SearchConfig, data: Dataset, study: SharedStudy, callback: SearchCallback
    ) -> None:
        self._config, self._data, self._study, self._callback = config, data, study, callback
        self._progress = Progress(stage="searching", steps=config.request.trials)
        study.optuna_study.pruner = _create_pruner(config.base.recipe.epochs)

    def run_trials(self) -> None:
        """Run trials until none remains to start and none is running in any process."""
        study, discard_count = self._study, 0
        while True:
            for orphan in study.close_orphaned_trials():
                self._callback.on_trial_ended(orphan)
            with ExitStack() as trial_lock:
                with study.acquire_lock("trials"):
                    trained_count = sum(trial.is_trained for trial in study.get_finished_trials())
                    running_count = len(study.get_running_trials())
                    remaining_count = self._config.request.trials - trained_count - running_count
                    trial = None
                    if remaining_count > 0 and discard_count < MAX_CONSECUTIVE_DISCARDS:
                        trial = sample_trial(study, self._config, self._data)
                    if isinstance(trial, SampledTrial):
                        trial_lock.enter_context(study.acquire_lock(trial.optuna_trial.number))
                    elif trial:
                        study.finish_trial(trial)
                step = min(trained_count, self._progress.steps)
                self._progress = replace(self._progress, step=step)
                self._callback.on_progress(self._progress)
                if isinstance(trial, SampledTrial):
                    if remaining_count > 1:
                        self._callback.on_trials_available()
                    trial = self._train_trial(trial)
            if trial:
                self._callback.on_trial_ended(trial)
                discard_count = 0 if trial.is_trained else discard_count + 1
                if not trial.parameters:  # The network exceeds the budget and is not searched.
                    return
            elif running_count:
                self._callback.on_waiting_for_trials()
                time.sleep(_POLL_INTERVAL_S)
            else:
                return

    def publish_trial(self, trial: TrialRecord, store: ModelStore) -> StoredModel:
        """Publish the model of `trial` to `store`, unless it is already published.

        The weights come from the trial's checkpoint. If that was deleted, training with the same
        seed reproduces them.
        """
        name, on_progress = self._config.request.name, self._callback.on_progress
        run_id = f"{self._study.name}/{trial.number}"
        directory = self._study.get_checkpoint_directory(trial.number)
        if model := find_published_model(store, name, run_id):
            return model
        architecture = apply_parameters(self._config.base, trial.parameters)
        fitted = trainer.fit_network(
            architecture,
            self._data,
            run_directory=directory,
            on_progress=self._report_training_progress,
        )
        fitted = dataclasses.replace(fitted, cpu_seconds=trial.cpu_seconds)
        return trainer.publish_network(
            fitted, name, store, run=run_id, run_directory=directory, on_progress=on_progress
        )

    def _train_trial(self, candidate: SampledTrial) -> TrialRecord:
        """Train `candidate` until it completes, fails or is pruned, and record it in the study."""
        study, request, optuna_trial = self._study, self._config.request, candidate.optuna_trial
        trial = TrialRecord(
            number=optuna_trial.number,
            state="complete",
            parameters=optuna_trial.params,
            price=candidate.cost,
        )
        directory = study.get_checkpoint_directory(trial.number)
        start_cpu_s, has_started = time.process_time(), False
        interrupted_number = optuna_trial.user_attrs.get(RETRY_OF_ATTRIBUTE)
        if interrupted_number is not None:
            interrupted_directory = study.get_checkpoint_directory(interrupted_number)
            if interrupted_directory.is_dir():
                with translate_write_errors(directory):
                    interrupted_directory.replace(directory)

        def report_or_prune(progress: Progress) -> None:
            nonlocal trial, has_started
            has_started = True
            should_prune = False
            if (accuracy := progress.validation_accuracy) is not None:
                trial = replace(trial, accuracy=accuracy, epochs=progress.epoch)
                # A multi-objective search never prunes: the cheapest network is on the Pareto
                # front at any accuracy.
                if not request.front:
                    optuna_trial.report(accuracy, progress.epoch)
                    # Pruning in the second half saves little time and loses trials that end well.
                    can_prune = request.prune and 2 * progress.step <= progress.steps
                    should_prune = (
                        can_prune and optuna_trial.should_prune() and self._has_complete_trial()
                    )
            self._report_training_progress(progress)
            if should_prune:
                raise optuna.TrialPruned

        architecture, objective_values = candidate.architecture, None
        try:
            fitted = trainer.fit_network(
                architecture, self._data, run_directory=directory, on_progress=report_or_prune
            )
        except optuna.TrialPruned:
            trial = replace(trial, state="pruned")
        except trainer.TooLargeError as error:
            trial = replace(trial, state="discarded", reason=str(error))
        except (InvalidInputError, ValueError) as error:  # ValueError: batch norm of one sample.
            if not has_started:  # The dataset is invalid, so every trial would fail.
                raise
            trial = replace(trial, state="failed", reason=str(error))
        else:
            accuracy = fitted.validation_accuracy
            trial = replace(trial, accuracy=accuracy, epochs=architecture.recipe.epochs)
            objective_values = [accuracy]
            if request.front:
                objective_values.append(candidate.cost.get_value(request.front))
        trial = replace(trial, cpu_seconds=round(time.process_time() - start_cpu_s, 2))
        with study.acquire_lock("trials"):
            study.finish_trial(trial, objective_values)
            self._delete_unneeded_checkpoints()
        return trial

    def _has_complete_trial(self) -> bool:
        """Return whether any trial is complete. Pruning waits for one: the leaders may all fail."""
        return any(trial.state == "complete" for trial in self._study.get_finished_trials())

    def _delete_unneeded_checkpoints(self) -> None:
        """Delete the checkpoints of finished trials, except Pareto-optimal and interrupted ones."""
        trials = self._study.get_finished_trials()
        front = find_pareto_trials(trials, self._config.cost_metric)
        front_numbers = {trial.number for trial in front}
        for trial in trials:
            if trial.number not in front_numbers and trial.state != "interrupted":
                directory = self._study.get_checkpoint_directory(trial.number)
                shutil.rmtree(directory, ignore_errors=True)

    def _report_training_progress(self, progress: Progress) -> None:
        """Report a trial's loss, accuracy and note as progress of the `searching` stage."""
        self._callback.on_progress(
            replace(
                self._progress,
                loss=progress.loss,
                validation_accuracy=progress.validation_accuracy,
                note=progress.note,
            )
        )


def _select_trial_to_publish(
    request: SearchRequest, trials: list[TrialRecord], front: list[TrialRecord]
) -> TrialRecord:
    """Return trial number `request.store_trial`, or by default the most accurate one on `front`."""
    if not front:
        counts_by_state = count_trials_by_state(trials)
        counts = ", ".join(f"{count} {state}" for state, count in counts_by_state.items())
        last_trial = trials[-1]
        raise InvalidInputError(
            f"no trial completed ({counts}), so there is no model to store. Increase the budget or "
            f"the number of trials, or change the search space. {last_trial.format_status()}"
        )
    if request.store_trial is None:
        return front[-1]
    for trial in trials:
        if trial.number == request.store_trial and trial.state == "complete":
            return trial
    raise InvalidInputError(
        f"cannot store trial {request.store_trial}: it is not a complete trial. Set `store_trial` "
        f"to one that is; the Pareto front has {', '.join(str(trial.number) for trial in front)}."
    )
