import os
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser
from typing import override

import msgspec
import pytest

from rangeline.costmodel import model_layers
from rangeline.shared.chips import GroundTruth
from rangeline.training.evaluation.evaluate import evaluate_model
from rangeline.training.reports import render_evaluation_report
from rangeline.training.reports.breakdown import compute_breakdown, select_worst_tracks
from rangeline.training.selection import Selection
from support.harness import run_cli_in_process

MARKUP = '"><script>document.title="ran"</script><img src=x onerror=alert(1)>{{ 7*7 }}$\\bad{$'


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    @override
    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    @override
    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def evaluation(sim_store, sim_test):
    return evaluate_model(sim_store.open_model("rlat"), sim_test)


@pytest.fixture(scope="module")
def report_with_markup(sim_store, sim_few):
    """A comparison whose classes, selection, serial number and paths contain HTML markup.

    The class with markup is unknown to the second model.
    """
    model, (first_class, *other_classes) = sim_store.open_model("sarnet"), sim_few.classes
    manifest = msgspec.structs.replace(model.manifest, classes=(MARKUP, *other_classes))
    examples = tuple(
        replace(
            example,
            label=MARKUP if example.label == first_class else example.label,
            path=example.path.with_name("<svg onload=alert(1)>.png"),
            truth=replace(example.truth, serial=MARKUP),
        )
        for example in sim_few.examples
    )
    selection = Selection(serials=(MARKUP,), depressions_deg=(15, 17))
    data = replace(sim_few, root=sim_few.root / "<iframe>", examples=examples, selection=selection)
    models = replace(model, manifest=manifest), sim_store.open_model("rlat")
    return render_evaluation_report(
        *(evaluate_model(model, data, lengths=[1], threshold=0.25) for model in models)
    )


def test_evaluate_command_writes_self_contained_report_with_its_metrics(
    evaluation, sim_store, sim_directory, tmp_path
):
    path = tmp_path / "new" / "report.html"
    options = "--data", sim_directory / "test", "--report", path
    assert run_cli_in_process(sim_store.root.parent, "evaluate", "rlat", *options).exit_code == 0

    page = ParsedPage(path.read_text(encoding="utf-8"))
    urls = [
        attributes[key]
        for _, attributes in page.tags
        for key in ("src", "href")
        if key in attributes
    ]
    assert len(urls) == 7 + 12
    assert all(url.startswith("data:image/") for url in urls)
    assert all(f"{accuracy:.2%}" in page.text for accuracy in evaluation.accuracy.values())
    assert f"{evaluation.model.manifest.members[0].n_parameters:,}" in page.text
    assert f"{model_layers(evaluation.model).macs / 1e6:.3g}M" in page.text
    assert "These chips are synthetic" in page.text
    assert "overestimated" not in page.text


def test_markup_in_names_is_escaped(report_with_markup):
    page = ParsedPage(report_with_markup)
    assert {"script", "svg", "iframe"}.isdisjoint(tag for tag, _ in page.tags)
    assert not any(key.startswith("on") for _, attributes in page.tags for key in attributes)
    for name in MARKUP, "<svg onload=alert(1)>.png", "<iframe>":
        assert name in page.text


def test_comparison_states_selection_threshold_and_unknown_classes(report_with_markup):
    page = ParsedPage(report_with_markup)
    assert "sarnet@1 vs rlat@1" in page.text
    assert f"Selection: depression 15°, 17°; serial {MARKUP}. Threshold: 0.25" in page.text
    assert page.text.count(f"Treated as unknown vehicles: {MARKUP}.") == 1
    element_ids = [attributes["id"] for _, attributes in page.tags if "id" in attributes]
    assert len(element_ids) == len(set(element_ids)) == 4


def test_report_of_only_unknown_classes_omits_accuracy(sim_store, sim_few):
    data = replace(sim_few, examples=(replace(sim_few.examples[0], label="boat"),))
    evaluation = evaluate_model(sim_store.open_model("rlat"), data, lengths=[1])
    text = ParsedPage(render_evaluation_report(evaluation)).text
    assert "Unknown labelled" in text
    assert "Reliability diagram" not in text
    assert not re.search(r"\bnan\b", text)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_browser_renders_markup_in_names_as_text(report_with_markup, tmp_path):
    (path := tmp_path / "report.html").write_text(report_with_markup, encoding="utf-8")
    features = "gpu", "quic", "background-networking", "component-update", "sync"
    flags = ["--headless", "--no-first-run", *(f"--disable-{feature}" for feature in features)]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}/user", "--dump-dom", path.as_uri()]
    page = ParsedPage(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert "script" not in dict(page.tags)
    assert MARKUP in page.text


def test_breakdown_is_consistent_with_track_results(evaluation):
    results, breakdown = evaluation.results[1], compute_breakdown(evaluation, 1)
    classes = evaluation.model.manifest.classes
    confusion = Counter((result.true_label, result.predicted_label) for result in results)
    for row in breakdown.classes:
        assert row.prediction_counts == [confusion[row.label, predicted] for predicted in classes]
        assert row.accuracy.value == confusion[row.label, row.label] / sum(row.prediction_counts)
    for row in breakdown.vehicles:  # Simulated sectors have equal chip counts.
        assert sum(row.sector_accuracies) / 12 == pytest.approx(row.accuracy.value)
    assert breakdown.accuracy.value == evaluation.accuracy[1]


def test_worst_tracks_are_confident_errors_then_least_confident_correct(evaluation):
    results = [replace(evaluation.results[1][0], true_label="truck"), *evaluation.results[1][1:]]
    ranked = select_worst_tracks(results, len(results))
    error_count = sum(not result.is_correct for result in results)
    confidences = [max(result.recognition.probabilities.values()) for result in ranked]
    assert error_count > 0
    assert not any(result.is_correct for result in ranked[:error_count])
    assert confidences[:error_count] == sorted(confidences[:error_count], reverse=True)
    assert confidences[error_count:] == sorted(confidences[error_count:])


def test_report_of_one_training_chip_without_azimuth(sim_store, sim_train):
    single_chip = replace(
        sim_train, examples=(replace(sim_train.examples[0], truth=GroundTruth()),)
    )
    text = ParsedPage(
        render_evaluation_report(evaluate_model(sim_store.open_model("rlat"), single_chip, "sets"))
    ).text
    assert "Accuracy is overestimated" in text
    assert "record no azimuth" in text
    assert "No projection" in text
    assert not re.search(r"\bnan\b", text)
