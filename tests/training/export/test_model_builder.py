"""The provenance of trained, imported and ensemble models."""

from dataclasses import replace
from importlib import metadata

import onnxruntime

from rangeline.training.architectures import ARCHITECTURES
from rangeline.training.evaluation.class_metrics import read_class_metrics
from rangeline.training.export.ensembles import build_ensemble
from rangeline.training.export.onnx_import import import_network
from rangeline.training.trainer import fit_network, publish_network


def test_imported_models_and_ensembles_have_a_data_fingerprint(
    sim_store, sim_few, sim_test, empty_store
):
    graph_path = sim_store.open_model("sarnet").directory / "network.onnx"
    data = replace(sim_few, skipped={"unrecognised": 1})
    first = import_network(graph_path, "first", empty_store, data)
    import_network(graph_path, "same-data", empty_store, data)
    import_network(graph_path, "other-data", empty_store, sim_test.select_examples(range(0, 96, 8)))
    provenance = first.manifest.provenance
    assert (provenance.data_fingerprint, provenance.skipped) == (data.fingerprint, data.skipped)
    assert tuple(read_class_metrics(first)) == data.classes

    matching = build_ensemble(["first", "same-data"], "matching", empty_store).manifest.provenance
    assert (matching.data_fingerprint, matching.n_chips) == (data.fingerprint, len(data.examples))
    mixed = build_ensemble(["first", "other-data"], "mixed", empty_store).manifest.provenance
    assert mixed.data_fingerprint == ""


def test_training_does_not_depend_on_the_name_of_the_runtime_distribution(
    sim_few, empty_store, monkeypatch
):
    find_distribution = metadata.Distribution.from_name

    def find_without_onnxruntime(name):
        return find_distribution("not-installed" if name == "onnxruntime" else name)

    monkeypatch.setattr(metadata.Distribution, "from_name", find_without_onnxruntime)
    fitted = fit_network(ARCHITECTURES["rlat"].apply_recipe_overrides({"epochs": 1}), sim_few)
    libraries = publish_network(fitted, "m", empty_store).manifest.provenance.libraries
    assert libraries.keys() == {"torch", "onnx", "onnxruntime", "numpy"}
    assert libraries["onnxruntime"] == onnxruntime.__version__
