"""`rangeline reproduce`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from rangeline.services.cli.options import ClassesOption, JsonOption, add_reading_options
from rangeline.services.cli.output.console import (
    get_console,
    print_error,
    print_json,
    print_notice,
    print_table,
)
from rangeline.services.cli.output.progress import open_progress_bar
from rangeline.services.cli.request_files import read_optional_toml, require_train_extra
from rangeline.shared.files import translate_write_errors
from rangeline.shared.read_options import Reading
from rangeline.shared.settings import Settings
from rangeline.training.selection import Selection

if TYPE_CHECKING:
    from rangeline.training.experiments import Experiment, RunResult, RunSpec


@add_reading_options
def reproduce_experiment(
    name: Annotated[
        str,
        Argument(
            metavar="EXPERIMENT",
            help="Rangeline's: accuracy, robustness, unknowns, rejection, variants, depression, "
            "synthetic, new-class or adapt-unknowns. "
            "From the papers: comparison, lengths, fractions, positions, sweep, cnns or sample.",
        ),
    ],
    data: Annotated[Path, Option(metavar="DIRECTORY", help="The training chips.")],
    test: Annotated[
        list[Path], Option(metavar="DIRECTORY", help="The test chips. Repeatable for `variants`.")
    ],
    reading: Reading,
    variants: Annotated[
        Path | None,
        Option(
            metavar="DIRECTORY",
            help="Test chips of other vehicles of the same classes, if --test lacks them.",
        ),
    ] = None,
    unknown: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", help="For `rejection`: chips of classes that --data lacks."),
    ] = None,
    original: Annotated[
        Path | None,
        Option(
            metavar="DIRECTORY", help="For `depression`: test chips in the conditions of --data."
        ),
    ] = None,
    classes: ClassesOption = None,
    only: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN",
            help="Select runs by name, such as lstm, length=4, M=2/L=6 or 'vgg*'. Repeatable.",
        ),
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, metavar="N", help="Number of training epochs for every run.")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Number of steps of `adapt` and `finetune`.")
    ] = None,
    chips: Annotated[
        int | None, Option(min=2, metavar="N", help="Maximum number of chips per vehicle.")
    ] = None,
    recipe: Annotated[
        Path | None, Option(metavar="FILE", help="TOML overrides of every run's recipe.")
    ] = None,
    output_directory: Annotated[
        Path,
        Option(
            "--out",
            metavar="DIRECTORY",
            help="Output directory for EXPERIMENT.md and EXPERIMENT.png.",
        ),
    ] = Path("studies"),
    as_json: JsonOption = False,
) -> None:
    """Reproduce an experiment. Rerun the command to resume after an interruption."""
    require_train_extra("an experiment")
    from rangeline.training import experiments
    from rangeline.training.data import load_dataset

    definition = experiments.find_experiment(name).filter_runs(only or ())
    overrides = read_optional_toml(recipe)
    selection = Selection(classes=tuple(classes or ()))
    training_set = load_dataset(data, reading, selection=selection)
    load_test_set = partial(
        load_dataset,
        explicit_options=reading,
        model_defaults=training_set.reading,
        purpose="test",
        expected_classes=training_set.classes,
    )
    first_test, *other_tests = (load_test_set(path, selection=selection) for path in test)
    inputs = experiments.InputDatasets(
        training=training_set,
        test=first_test,
        other_tests=tuple(other_tests),
        variants=load_test_set(variants) if variants else None,
        unknown=load_test_set(unknown) if unknown else None,
        original=load_test_set(original, selection=selection) if original else None,
    )
    experiment = experiments.prepare_experiment(
        definition,
        inputs,
        overrides=overrides | ({"epochs": epochs} if epochs else {}),
        chips_per_vehicle=chips,
        step_count=steps,
    )
    with translate_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
    if any(result.error for result in _execute_runs(experiment, output_directory, as_json)):
        raise Exit(1)


def _execute_runs(experiment: Experiment, output_directory: Path, as_json: bool) -> list[RunResult]:
    """Execute the runs of `experiment` in order, print their results and write the report."""
    from rangeline.training.experiments import build_results_table, write_experiment_report
    from rangeline.training.experiments.runner import execute_run

    runs, caveats = experiment.spec.runs, experiment.list_caveats()
    cache_directory = Settings.from_environment().runs_directory / "studies"
    results = []
    try:
        for number, run in enumerate(runs, 1):
            print_notice(f"[{number}/{len(runs)}] {run.name}")
            with open_progress_bar() as on_progress:
                results.append(result := execute_run(run, experiment, cache_directory, on_progress))
            if result.error:
                print_error(f"{run.name}: {result.error}")
            if as_json:
                _print_run_json(experiment, run, result, caveats)
    finally:
        if results:  # also after Ctrl-C, since a full experiment takes days
            files = write_experiment_report(experiment, results, output_directory)
            print_notice(f"Wrote {' and '.join(map(str, files))}.")

    if not as_json:
        print(experiment.spec.title)
        if experiment.spec.measure:
            print("In %, by the number of chips fused")
        else:
            print(f"Accuracy in %, compared with {experiment.spec.source}")
        (name_header, *value_headers), *rows = build_results_table(experiment, results)
        print_table([name_header, *(f">{header}" for header in value_headers)], rows)
        if caveats:
            get_console().print("Not comparable with the paper:", *caveats, sep="\n- ")
    return results


def _print_run_json(
    experiment: Experiment, run: RunSpec, result: RunResult, caveats: list[str]
) -> None:
    accuracies = result.accuracy
    print_json(
        {
            "study": experiment.spec.name,
            "run": run.name,
            "accuracy": {name: estimate.value for name, estimate in accuracies.items()},
            "interval": {
                name: (estimate.low, estimate.high) for name, estimate in accuracies.items()
            },
            "paper": {
                name: round(value / 100, 4) for name, value in run.paper_accuracy.items() if value
            },
            "figures": result.figures,
            "cpu_seconds": result.cpu_seconds,
            "parameters": result.n_parameters,
            "macs": result.macs,
            "comparable": not caveats,
            "caveats": caveats,
            "error": result.error,
        }
    )
