import warnings

import msgspec
import numpy as np
import onnx
import pytest
import torch
from torch import nn

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.models.recognizer import Recognizer
from rangeline.training.evaluation.evaluate import evaluate_model
from rangeline.training.export.onnx_import import import_network


def write_graph(path, *, channels=1, class_count=4):
    """Write a typical user export: a static batch of one, an old opset and a final softmax."""
    network = nn.Sequential(
        nn.Conv2d(channels, 4, 8, 8), nn.Flatten(), nn.Linear(4 * 36, class_count), nn.Softmax(1)
    )
    example = torch.zeros(1, channels, 48, 48)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (example,), path, dynamo=False, opset_version=13)
    return path


@pytest.mark.parametrize("name", ["rlat", "sarnet"])
def test_imported_graph_predicts_like_its_source_model(
    name, sim_store, sim_test, sim_few, empty_store
):
    source = sim_store.open_model(name)
    graph_path = source.directory / source.manifest.members[0].graph_file
    settings = msgspec.structs.asdict(source.manifest.members[0].preprocessor)
    del settings["trained_on"], settings["spacing_m"]
    imported = import_network(
        graph_path, "imported", empty_store, sim_test, preprocessor_overrides=settings
    )
    source_results, imported_results = (
        evaluate_model(model, sim_few).results[2] for model in (source, imported)
    )
    assert [result.predicted_label for result in source_results] == [
        result.predicted_label for result in imported_results
    ]
    assert imported.manifest.members[0].calibration.threshold


def test_import_makes_batch_dynamic_and_bypasses_softmax(sim_few, empty_store, tmp_path):
    classes = sim_few.classes[::-1]
    model = import_network(
        write_graph(tmp_path / "net.onnx"),
        "imported",
        empty_store,
        sim_few,
        classes=classes,
        preprocessor_overrides={"exponent": 1.0},
    )
    preprocessor = model.manifest.members[0].preprocessor
    assert (preprocessor.rows, preprocessor.exponent, model.manifest.classes) == (48, 1.0, classes)
    inputs = [preprocessor.preprocess_chip(example.chip) for example in sim_few.examples]
    logits = Recognizer(model).graphs[0].compute_scores(inputs).logits
    assert not np.allclose(logits.sum(axis=1), 1)


def write_graph_with_external_data(path):
    model = onnx.load(write_graph(path))
    onnx.save(model, path, save_as_external_data=True, location="net.onnx.data")
    return path


def write_graph_with_missing_data(path):
    write_graph_with_external_data(path).with_suffix(".onnx.data").unlink()


def write_graph_with_data_in_other_directory(path):
    (other_directory := path.parent / "inner").mkdir()
    model = onnx.load(
        write_graph_with_external_data(other_directory / path.name), load_external_data=False
    )
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = str(other_directory / entry.value)
    path.write_bytes(model.SerializeToString())


def write_graph_with_symlinked_data(path):
    (other_directory := path.parent / "inner").mkdir()
    weights = write_graph_with_external_data(path).with_suffix(".onnx.data")
    weights.symlink_to(weights.replace(other_directory / "private"))


def test_external_data_is_embedded_in_the_model(sim_few, empty_store, tmp_path):
    model = import_network(
        write_graph_with_external_data(tmp_path / "net.onnx"), "m", empty_store, sim_few
    )
    (tmp_path / "net.onnx.data").unlink()
    assert len(evaluate_model(model, sim_few, lengths=[1]).results[1]) == len(sim_few.examples)


def write_graph_with_unknown_operator(path):
    model = onnx.load(write_graph(path))
    model.graph.node[0].op_type = "UnknownOperator"
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: path.write_bytes(b"PK\x03\x04 a checkpoint"), "is not an ONNX graph"),
        (lambda path: path.write_bytes(b""), "is not an ONNX graph"),
        (lambda path: write_graph(path, channels=3), r"takes inputs of shapes \[\[1, 3, 48, 48"),
        (lambda path: write_graph(path, class_count=10), "returns 10 logits.*4 classes"),
        (write_graph_with_missing_data, "must be in its directory"),
        (write_graph_with_data_in_other_directory, "must be in its directory"),
        (write_graph_with_symlinked_data, "must be in its directory"),
        (write_graph_with_unknown_operator, "does not load"),
    ],
)
def test_invalid_file_is_rejected_with_its_name(
    write_file, message, sim_few, empty_store, tmp_path
):
    write_file(tmp_path / "net.onnx")
    with pytest.raises(InvalidInputError, match=f"net.onnx: .*{message}"):
        import_network(tmp_path / "net.onnx", "imported", empty_store, sim_few)
    assert not empty_store.list_names()
