"""The `rangeline train` command."""

from rangeline.services.cli.job_submission import queue_job
from rangeline.services.cli.options import (
    ArchitectureArgument,
    DataOption,
    EpochsOption,
    FollowOption,
    JsonOption,
    NameOption,
    QueueOption,
    RecipeOption,
    SeedOption,
    add_reading_options,
    add_selection_options,
)
from rangeline.services.cli.output.progress import open_progress_bar
from rangeline.services.cli.output.summaries import print_stored_model
from rangeline.services.cli.request_files import (
    open_local_store,
    read_recipe_overrides,
    require_train_extra,
)
from rangeline.shared.read_options import Reading
from rangeline.shared.settings import Settings
from rangeline.training.requests import TrainingRequest
from rangeline.training.selection import Selection


@add_selection_options
@add_reading_options
def train_model(
    architecture: ArchitectureArgument,
    data: DataOption,
    name: NameOption,
    reading: Reading,
    selection: Selection,
    recipe: RecipeOption = None,
    epochs: EpochsOption = None,
    seed: SeedOption = None,
    queue: QueueOption = False,
    follow: FollowOption = False,
    as_json: JsonOption = False,
) -> None:
    """Train a model and store it. Rerun an interrupted command to resume it."""
    request = TrainingRequest(
        architecture=architecture,
        data=str(data.absolute()),
        name=name,
        recipe=read_recipe_overrides(architecture, recipe, epochs, seed),
        reading=reading,
        selection=selection,
    )
    if queue:
        queue_job(request, follow=follow, as_json=as_json)
        return

    from rangeline.training.run.execution import run_request
    from rangeline.training.run.validation import validate_request
    from rangeline.training.search.records import SearchCallback

    validate_request(request)
    require_train_extra("training")
    store = open_local_store()
    with open_progress_bar() as on_progress:
        result = run_request(
            request, Settings.from_environment(), store, SearchCallback(on_progress)
        )
    print_stored_model(result.model, store, as_json)
