"""An experiment's results as a table and a Markdown report, next to the published values."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import mean, stdev
from typing import Final

from rangeline.shared.files import write_atomically
from rangeline.training.experiments.experiment import Experiment
from rangeline.training.experiments.plot import plot_experiment
from rangeline.training.experiments.results import RunResult
from rangeline.training.experiments.specs import RunSpec

_TEST_SET_SUFFIXES: Final = {"standard": "", "variants": " with variants"}


def build_results_table(
    experiment: Experiment, results: Sequence[RunResult], *, wide: bool = False
) -> list[list[str]]:
    """Return a header row and the rows of `results`, those of the first runs of `experiment`.

    The table fits in 80 columns unless `wide` adds intervals and the paper's network sizes.
    """
    runs = experiment.spec.runs
    if not experiment.spec.is_reproduction:
        return _build_metrics_table(runs, results, wide=wide)
    rows = [
        _build_reproduction_row(experiment, run, result, wide=wide)
        for run, result in zip(runs, results, strict=False)
    ]
    return [[header for header, _ in rows[0]], *([text for _, text in row] for row in rows)]


def write_experiment_report(
    experiment: Experiment, results: Sequence[RunResult], directory: Path
) -> list[Path]:
    """Write `NAME.md`, and `NAME.png` for a reproduction, to `directory`, and return their paths.

    `results` may cover only the first runs of `experiment`.
    """
    spec = experiment.spec
    report_path, plot_path = directory / f"{spec.name}.md", directory / f"{spec.name}.png"
    headers, *rows = build_results_table(experiment, results, wide=True)
    delimiter_row = ["---", *["--:"] * (len(headers) - 1)]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (headers, delimiter_row, *rows))
    summary = f"{len(results)} of {len(spec.runs)} runs. {_describe_datasets(experiment)}"
    if not spec.is_reproduction:
        _write_markdown(
            report_path,
            f"# {spec.title}",
            f"In percent: mean ± standard deviation over seeds; {summary}",
            table,
            _format_bullet_list("Method:", spec.method_notes),
        )
        return [report_path]
    _write_markdown(
        report_path,
        f"# {spec.title}",
        f"Reproduces {spec.source}. Accuracy in percent; {summary}",
        _format_bullet_list("**Not comparable with the paper:**", experiment.list_caveats()),
        table,
        f"![{spec.title}]({plot_path.name})",
        _format_bullet_list("Deviations from the paper on any dataset:", spec.method_notes),
    )
    plot_experiment(experiment, results, plot_path)
    return [report_path, plot_path]


def _describe_datasets(experiment: Experiment) -> str:
    """Return a sentence with the chip count of each dataset."""
    clauses = [f"Trained on {len(experiment.training_set.examples):,} chips"]
    if experiment.adaptation_set:
        clauses.append(f"adapted on {len(experiment.adaptation_set.examples):,}")
    test_sizes = (
        f"{len(data.examples):,}{_TEST_SET_SUFFIXES.get(name, f' in `{name}`')}"
        for name, data in experiment.test_sets.items()
    )
    return ", ".join([*clauses, f"tested on {', '.join(test_sizes)}."])


def _write_markdown(path: Path, *paragraphs: str) -> None:
    write_atomically(path, ("\n\n".join(filter(None, paragraphs)) + "\n").encode())


def _build_metrics_table(
    runs: Sequence[RunSpec], results: Sequence[RunResult], *, wide: bool
) -> list[list[str]]:
    """Return a table with a column per track length, and each series' mean metrics over seeds.

    Failed runs are excluded from the means.
    """
    lengths = sorted(
        {length for result in results for values in result.figures.values() for length in values}
    )
    rows, empty_cells = [["metric", *map(str, lengths)]], [""] * len(lengths)
    for series, pairs in groupby(zip(runs, results, strict=False), lambda pair: pair[0].series):
        if not (seed_results := [result for _, result in pairs if not result.error]):
            rows.append([f"{series}: failed", *empty_cells])
            continue
        cpu_seconds = mean(result.cpu_seconds for result in seed_results)
        heading = f"{series}: {len(seed_results)} × {cpu_seconds:.0f} CPU s"
        rows.append([f"**{heading}**" if wide else heading, *empty_cells])
        for name in seed_results[0].figures:
            columns = (
                [100 * result.figures[name][length] for result in seed_results]
                for length in lengths
            )
            rows.append([name, *(_format_mean(column, show_stdev=wide) for column in columns)])
    return rows


def _build_reproduction_row(
    experiment: Experiment, run: RunSpec, result: RunResult, *, wide: bool
) -> list[tuple[str, str]]:
    """Return the (column header, cell text) pairs that compare `result` with the paper."""
    cells = [("run", run.name)]
    for name in experiment.test_sets:
        accuracy = result.accuracy.get(name)
        header = "accuracy" if name == "standard" else "+variants"
        cells.append((header, f"{100 * accuracy.value:.2f}" if accuracy else "failed"))
        if wide:
            interval = f"{100 * accuracy.low:.1f} to {100 * accuracy.high:.1f}" if accuracy else "-"
            cells.append(("95% interval", interval))
        cells.append(("paper", _format_number(run.paper_accuracy.get(name))))
    if run.architecture.input_kind == "image":
        cells.append(("searched", _format_number(run.paper_searched_accuracy)))
    cells.append(("M params", _format_number(result.n_parameters, 1e6)))
    if wide:
        is_published_size = run.series == run.architecture.name and any(run.paper_accuracy.values())
        paper_parameters = run.architecture.paper_parameters if is_published_size else None
        cells.append(("paper", _format_number(paper_parameters, 1e6)))
    cells.append(("M MACs", _format_number(result.macs, 1e6)))
    if wide and any(other_run.paper_macs for other_run in experiment.spec.runs):
        cells.append(("paper", _format_number(run.paper_macs, 1e6)))
    return cells


def _format_mean(values: Sequence[float], *, show_stdev: bool) -> str:
    suffix = f" ± {stdev(values):.2f}" if show_stdev and len(values) > 1 else ""
    return f"{mean(values):.2f}{suffix}"


def _format_number(value: float | None, unit: float = 1.0) -> str:
    return "-" if value is None else f"{value / unit:,.2f}"


def _format_bullet_list(heading: str, items: Sequence[str]) -> str:
    return "\n".join([heading, "", *(f"- {item}" for item in items)]) if items else ""
