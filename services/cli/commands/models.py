"""`rangeline models`: commands on the store in RANGELINE_HOME, or on a server's store."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, Option, confirm

import rangeline
from rangeline.services.cli.options import JsonOption
from rangeline.services.cli.output.console import print_json, print_notice, print_table
from rangeline.services.cli.request_files import open_local_store

if TYPE_CHECKING:
    from rangeline.shared.results import ModelSummary


_RemoteOption = Annotated[
    bool, Option("--remote", help="Use the running server's store instead of RANGELINE_HOME's.")
]


def list_models(remote: _RemoteOption = False, as_json: JsonOption = False) -> None:
    """List all stored versions. The validation accuracy is for a single chip."""
    store = open_local_store()
    if remote:
        with rangeline.Client() as client:
            summaries = client.models.list()
    else:
        summaries = [store.summarize_model(model) for model in store.list_models()]
    if as_json:
        for summary in summaries:
            print_json(_to_json_fields(summary))
    elif not summaries:
        location = "the server's store" if remote else store.root
        print(f"No models in {location} yet. `rangeline train` creates one.")
    else:
        print_table(
            ["model", "live", "architecture", ">classes", ">validation", "created"],
            (
                [
                    f"{summary.name}@{summary.version}",
                    "yes" if summary.live else "",
                    " + ".join(summary.architectures),
                    len(summary.classes),
                    None
                    if summary.validation_accuracy is None
                    else f"{summary.validation_accuracy:.1%}",
                    f"{summary.create_time.astimezone():%Y-%m-%d %H:%M}",
                ]
                for summary in summaries
            ),
        )


def show_model(
    model: Annotated[str, Argument(help="NAME for its live version, or NAME@VERSION.")],
    as_json: JsonOption = False,
) -> None:
    """Show a version's classes, input format and provenance."""
    store = open_local_store()
    stored = store.open_model(model)
    manifest, provenance = stored.manifest, stored.manifest.provenance
    summary = _to_json_fields(store.summarize_model(stored))
    if as_json:
        print_json(summary | msgspec.structs.asdict(manifest) | {"folder": stored.directory})
        return
    rows = [["live", "yes" if summary["live"] else "no"], ["classes", ", ".join(manifest.classes)]]
    for member in manifest.members:
        preprocessor = member.preprocessor
        height, width = preprocessor.get_crop_shape()
        input_description = f"{preprocessor.trained_on} chips, centre crop {height}×{width}"
        rows.append(
            [member.architecture, f"{member.n_parameters:,} parameters; {input_description}"]
        )
    if (reading := manifest.reading).forms:
        flags = f"--scaling {reading.scaling} --radar {reading.radar}"
        rows.append(["input", f"{', '.join(reading.forms)} as {flags}"])
    if provenance.parent:
        rows.append(["parent", provenance.parent])
    if provenance.n_chips:
        kind = "synthetic chips" if provenance.synthetic else "chips"
        rows.append(["data", f"{provenance.n_chips:,} {kind} in {provenance.data}"])
    if provenance.skipped:
        counts = (f"{count:,} {reason}" for reason, count in provenance.skipped.items())
        rows.append(["skipped", ", ".join(counts)])
    if accuracies := provenance.validation_accuracy:
        percentages = (f"{accuracy:.1%} after {length}" for length, accuracy in accuracies.items())
        rows.append(["validation", ", ".join(percentages)])
    rows += [["created", f"{manifest.created.astimezone():%c}"], ["files", str(stored.directory)]]
    print_table(["model", stored.ref], rows)


def promote_model(
    model: Annotated[str, Argument(help="NAME@VERSION, or NAME for its newest version.")],
    remote: _RemoteOption = False,
    force: Annotated[
        bool,
        Option("--force", help="Skip the confirmation if it lacks classes of the live version."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Make a version live, after checking that it loads and runs.

    Open tracks continue with the version on which they started.
    """
    if remote:
        with rangeline.Client() as client:
            summaries = client.models.list()
            ref, force = (model, True) if force else _confirm_promotion(model, summaries)
            promoted = client.models.promote(ref, force=force)
    else:
        from rangeline.shared.models.recognizer import validate_model

        store = open_local_store()
        summaries = [store.summarize_model(stored) for stored in store.list_models()]
        ref, force = (model, True) if force else _confirm_promotion(model, summaries)
        promoted = store.summarize_model(store.promote_model(ref, validate_model, force=force))
    if as_json:
        print_json(_to_json_fields(promoted))
        return
    print(f"{promoted.name}@{promoted.version} is live.")
    previous = _find_live_summary(promoted.name, summaries)
    if previous and previous.version != promoted.version:
        previous_ref = f"{previous.name}@{previous.version}"
        print(f"To roll back: rangeline models promote {previous_ref}{' --remote' * remote}")
        _warn_if_less_accurate(promoted, previous)


def remove_model(
    model: Annotated[str, Argument(help="NAME@VERSION, or NAME for all of its versions.")],
    as_json: JsonOption = False,
) -> None:
    """Remove a model or a version. Open tracks can use it until they end."""
    from rangeline.shared.models import ModelRef

    for ref in open_local_store().remove_model(model):
        name, version = ModelRef.parse(ref)
        if as_json:
            print_json({"model": name, "version": version})
        else:
            print(f"Removed {ref}. Inference deletes its files once no track needs them.")


def _confirm_promotion(ref: str, summaries: Sequence[ModelSummary]) -> tuple[str, bool]:
    """On a terminal, ask for confirmation if `ref` lacks classes of the live version.

    Return the ref to promote and the value of `force`. A confirmed ref includes its version, so
    that the confirmation cannot apply to one that was published concurrently.
    """
    from rangeline.shared.models import ModelRef, describe_class_loss

    name, version = ModelRef.parse(ref)
    matches = [
        summary
        for summary in summaries
        if summary.name == name and version in (None, summary.version)
    ]
    if not matches or not (live := _find_live_summary(name, summaries)):
        return ref, False
    candidate_ref, live_ref = (
        str(ModelRef(name, summary.version)) for summary in (matches[-1], live)
    )
    loss = describe_class_loss(candidate_ref, matches[-1].classes, live_ref, live.classes)
    if loss is None or not (sys.stdin and sys.stdin.isatty()):
        return ref, False
    confirm(f"{loss} Promote it anyway?", abort=True, err=True)
    return candidate_ref, True


def _find_live_summary(name: str, summaries: Sequence[ModelSummary]) -> ModelSummary | None:
    return next((summary for summary in summaries if summary.live and summary.name == name), None)


def _warn_if_less_accurate(promoted: ModelSummary, previous: ModelSummary) -> None:
    """Warn if `promoted` has a lower validation accuracy than `previous` on the same data."""
    accuracy, previous_accuracy = promoted.validation_accuracy, previous.validation_accuracy
    is_comparable = promoted.data_fingerprint == previous.data_fingerprint != ""
    if is_comparable and accuracy and previous_accuracy and accuracy < previous_accuracy:
        print_notice(
            f"warning: its validation accuracy is {accuracy:.1%}, "
            f"and version {previous.version}'s is {previous_accuracy:.1%}."
        )


def _to_json_fields(summary: ModelSummary) -> dict[str, object]:
    return {"model": summary.name} | msgspec.structs.asdict(summary)
