"""Studies in Optuna's SQL storage, which stores only JSON, and the locking among their workers.

A process holds a trial's lock while it runs the trial. A running trial whose lock is free is
therefore orphaned, which is detected immediately, without a heartbeat timeout.
"""

import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Final

import msgspec
import optuna
import sqlalchemy
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial
from optuna.trial import TrialState as OptunaState

from rangeline.shared.errors import InvalidInputError, UnavailableError
from rangeline.shared.settings import Settings
from rangeline.training.search.locks import FileLocks, PostgresLocks
from rangeline.training.search.records import TrialRecord

RETRY_OF_ATTRIBUTE: Final = "second_try_of"
"""The user attribute of a retry, whose value is the number of the interrupted trial."""
_RECORD_ATTRIBUTE: Final = "ending"
"""The user attribute that stores a finished trial's record, except its number and parameters."""
_MIN_TRIALS_FOR_IMPORTANCE: Final = 4
_OPTUNA_STATES: Final = {
    "complete": OptunaState.COMPLETE,
    # The sampler avoids the region of a PRUNED trial, and ignores a trial in state FAIL.
    "pruned": OptunaState.PRUNED,
    "failed": OptunaState.PRUNED,
    "discarded": OptunaState.PRUNED,
    "interrupted": OptunaState.FAIL,
}


class StudyStorage:
    """The study database: PostgreSQL at RANGELINE_STUDY_URL, or else SQLite in RANGELINE_HOME."""

    def __init__(self, settings: Settings) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.directory = settings.home_directory / "studies"
        self.locks: FileLocks | PostgresLocks
        if settings.study_url is None:
            self.locks = FileLocks(self.directory / "locks")
            url = sqlalchemy.URL.create("sqlite", database=str(self.directory / "studies.db"))
            options = {"connect_args": {"timeout": 60}}
        else:
            url, options = _parse_postgres_url(settings.study_url), {}
            self.locks = PostgresLocks(url.render_as_string(hide_password=False))
        self.address = url.difference_update_query(["password", "sslpassword"]).render_as_string()
        """The database URL with its password removed, for messages."""
        with self.translate_errors(), self.locks.acquire_lock("tables"):
            self.optuna_storage = optuna.storages.RDBStorage(
                url.render_as_string(hide_password=False), options | {"pool_pre_ping": True}
            )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise a database error, such as a full disk or lost connection, as `UnavailableError`."""
        try:
            yield
        except (sqlalchemy.exc.DBAPIError, optuna.exceptions.StorageInternalError) as error:
            database_error = error if hasattr(error, "orig") else error.__cause__ or error
            cause = str(getattr(database_error, "orig", database_error)).partition("\n")[0]
            raise UnavailableError(
                f"the study database {self.address} cannot be opened or written ({cause}). Check "
                "the database, its free disk space, and RANGELINE_STUDY_URL."
            ) from None

    def open_study(self, name: str, *, has_cost: bool) -> SharedStudy:
        """Load or create study `name`. It maximises accuracy and, if `has_cost`, minimises cost."""
        directions = [StudyDirection.MAXIMIZE] + [StudyDirection.MINIMIZE] * has_cost
        with self.locks.acquire_lock("tables"):
            study = optuna.create_study(
                storage=self.optuna_storage,
                study_name=name,
                directions=directions,
                load_if_exists=True,
            )
        return SharedStudy(study, self)

    def load_study(self, name: str) -> SharedStudy:
        return SharedStudy(optuna.load_study(storage=self.optuna_storage, study_name=name), self)


class SharedStudy:
    """An Optuna study with the locks that let several processes run its trials."""

    def __init__(self, optuna_study: optuna.Study, storage: StudyStorage) -> None:
        self.optuna_study, self.name = optuna_study, optuna_study.study_name
        self._optuna_storage, self._locks = storage.optuna_storage, storage.locks
        self.directory: Path = storage.directory / self.name

    def acquire_lock(
        self, resource: str | int, *, wait: bool = True
    ) -> AbstractContextManager[bool]:
        """Return a context that holds the lock on `resource`: `trials`, `model` or a trial number.

        The context yields False if the lock is busy and `wait` is false.
        """
        return self._locks.acquire_lock(f"{self.name}.{resource}", wait=wait)

    def get_checkpoint_directory(self, trial_number: int) -> Path:
        return self.directory / str(trial_number)

    def get_finished_trials(self) -> list[TrialRecord]:
        trials = self.optuna_study.get_trials(deepcopy=False)
        return [_to_trial_record(trial) for trial in trials if trial.state.is_finished()]

    def get_running_trials(self) -> list[FrozenTrial]:
        return self.optuna_study.get_trials(deepcopy=False, states=[OptunaState.RUNNING])

    def finish_trial(
        self, trial: TrialRecord, objective_values: Sequence[float] | None = None
    ) -> None:
        """Store the final state and result of `trial`. The caller must hold the `trials` lock."""
        storage = self._optuna_storage
        study_id = storage.get_study_id_from_name(self.name)
        trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
        fields = msgspec.to_builtins(trial)
        del fields["number"], fields["parameters"]
        storage.set_trial_user_attr(trial_id, _RECORD_ATTRIBUTE, fields)
        self.optuna_study.tell(trial.number, objective_values, _OPTUNA_STATES[trial.state])
        self._locks.delete_lock(f"{self.name}.{trial.number}")

    def compute_importances(self) -> dict[str, float]:
        """Return each parameter's importance for accuracy; empty if too few trials were trained.

        Optuna ignores pruned and failed trials, which identify bad values, so all trained trials
        are copied into an in-memory study as complete ones.
        """
        in_memory_study = optuna.create_study(direction="maximize")
        for frozen_trial in self.optuna_study.get_trials(deepcopy=False):
            trial = _to_trial_record(frozen_trial)
            if trial.is_trained:
                in_memory_study.add_trial(
                    optuna.create_trial(
                        value=trial.accuracy or 0,
                        params=frozen_trial.params,
                        distributions=frozen_trial.distributions,
                    )
                )
        if len(in_memory_study.trials) < _MIN_TRIALS_FOR_IMPORTANCE:
            return {}
        with warnings.catch_warnings(action="ignore"):
            return optuna.importance.get_param_importances(in_memory_study)

    def close_orphaned_trials(self) -> list[TrialRecord]:
        """Mark running trials whose process has exited as `interrupted`, and return them."""
        closed_trials = []
        with self.acquire_lock("trials"):
            for trial in self.get_running_trials():
                with self.acquire_lock(trial.number, wait=False) as is_orphaned:
                    if is_orphaned:
                        closed_trials.append(self._close_orphaned_trial(trial))
        return closed_trials

    def _close_orphaned_trial(self, orphan: FrozenTrial) -> TrialRecord:
        """Finish `orphan` as `interrupted`, and enqueue a retry unless it is itself a retry."""
        trial = _to_trial_record(orphan)
        if RETRY_OF_ATTRIBUTE in orphan.user_attrs:  # The trial itself may crash the process.
            shutil.rmtree(self.get_checkpoint_directory(orphan.number), ignore_errors=True)
        else:
            parameters = orphan.system_attrs.get("fixed_params", {}) | orphan.params
            self.optuna_study.enqueue_trial(parameters, {RETRY_OF_ATTRIBUTE: orphan.number})
        self.finish_trial(msgspec.structs.replace(trial, state="interrupted"))
        return trial


def _to_trial_record(trial: FrozenTrial) -> TrialRecord:
    """Return the record stored in `trial`, or an `interrupted` one if it has no final record."""
    fallback = {"state": "interrupted", "reason": "its process stopped."}
    is_finished = trial.state.is_finished()
    fields = trial.user_attrs.get(_RECORD_ATTRIBUTE, fallback) if is_finished else fallback
    return msgspec.convert(
        fields | {"number": trial.number, "parameters": trial.params}, TrialRecord
    )


def _parse_postgres_url(text: str) -> sqlalchemy.URL:
    """Parse `text` and select the psycopg driver. The error omits `text`, which has a password."""
    try:
        url = sqlalchemy.make_url(text)
        if url.get_backend_name() in ("postgresql", "postgres"):
            return url.set(drivername="postgresql+psycopg")
    except sqlalchemy.exc.ArgumentError, ValueError:
        pass
    raise InvalidInputError(
        "RANGELINE_STUDY_URL must have the form postgresql://USER:PASSWORD@HOST/DATABASE. "
        "If it is unset, studies are stored in SQLite under RANGELINE_HOME."
    )
