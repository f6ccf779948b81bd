"""`rangeline calibrate`, `finetune` and `adapt`, which derive a version from a stored model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rangeline.services.cli.job_submission import queue_job
from rangeline.services.cli.options import (
    DataOption,
    FollowOption,
    JsonOption,
    QueueOption,
    add_reading_options,
    add_selection_options,
)
from rangeline.services.cli.output.derivations import print_derived_model
from rangeline.services.cli.output.progress import open_progress_bar
from rangeline.services.cli.request_files import open_local_store, require_train_extra
from rangeline.shared.read_options import Reading
from rangeline.shared.settings import Settings
from rangeline.training.requests import (
    DEFAULT_STEP_COUNT,
    AdaptationRequest,
    CalibrationRequest,
    DerivationRequest,
    FinetuningRequest,
)
from rangeline.training.selection import Selection

_ParentArgument = Annotated[
    str, Argument(help="The parent model: NAME for its live version, or NAME@VERSION.")
]
_NameOption = Annotated[
    str | None,
    Option("--name", metavar="NAME", help="The new version's name. Defaults to the parent's."),
]
_StepsOption = Annotated[
    int, Option(metavar="N", help="Training steps for each member, rounded up to whole epochs.")
]
_SeedOption = Annotated[
    int, Option(metavar="N", help="Random seed. The same seed gives the same model.")
]


@add_selection_options
@add_reading_options
def calibrate_model(
    model: _ParentArgument,
    data: DataOption,
    reading: Reading,
    selection: Selection,
    name: _NameOption = None,
    false_rejection_rate: Annotated[
        float | None,
        Option(
            metavar="FRACTION",
            help="The fraction of these chips that gets no label. Defaults to 0.05.",
        ),
    ] = None,
    queue: QueueOption = False,
    follow: FollowOption = False,
    as_json: JsonOption = False,
) -> None:
    """Refit a model's calibration to new labelled chips."""
    request = CalibrationRequest(
        model=model,
        data=str(data.absolute()),
        name=name or "",
        reading=reading,
        selection=selection,
        false_rejection_rate=false_rejection_rate,
    )
    _run_derivation(request, queue=queue, follow=follow, as_json=as_json)


@add_selection_options
@add_reading_options
def finetune_model(
    model: _ParentArgument,
    data: DataOption,
    reading: Reading,
    selection: Selection,
    name: _NameOption = None,
    steps: _StepsOption = DEFAULT_STEP_COUNT,
    seed: _SeedOption = 0,
    queue: QueueOption = False,
    follow: FollowOption = False,
    as_json: JsonOption = False,
) -> None:
    """Teach a model known or new classes from a few chips."""
    request = FinetuningRequest(
        model=model,
        data=str(data.absolute()),
        name=name or "",
        reading=reading,
        selection=selection,
        steps=steps,
        seed=seed,
    )
    _run_derivation(request, queue=queue, follow=follow, as_json=as_json)


@add_selection_options
@add_reading_options
def adapt_model(
    model: _ParentArgument,
    data: Annotated[
        Path, Option(metavar="DIRECTORY", help="Chips in any layout. Their labels are ignored.")
    ],
    reading: Reading,
    selection: Selection,
    name: _NameOption = None,
    steps: _StepsOption = DEFAULT_STEP_COUNT,
    seed: _SeedOption = 0,
    queue: QueueOption = False,
    follow: FollowOption = False,
    as_json: JsonOption = False,
) -> None:
    """Adapt a model to unlabelled chips from new conditions."""
    request = AdaptationRequest(
        model=model,
        data=str(data.absolute()),
        name=name or "",
        reading=reading,
        selection=selection,
        steps=steps,
        seed=seed,
    )
    _run_derivation(request, queue=queue, follow=follow, as_json=as_json)


def _run_derivation(
    request: DerivationRequest, *, queue: bool, follow: bool, as_json: bool
) -> None:
    if queue:
        queue_job(request, follow=follow, as_json=as_json)
        return

    from rangeline.training.run.execution import run_request
    from rangeline.training.run.validation import validate_request
    from rangeline.training.search.records import SearchCallback

    validate_request(request)
    if not isinstance(request, CalibrationRequest):
        require_train_extra("training")
    store = open_local_store()
    with open_progress_bar() as on_progress:
        result = run_request(
            request, Settings.from_environment(), store, SearchCallback(on_progress)
        )
    print_derived_model(result.model, result.summary, store, as_json)
