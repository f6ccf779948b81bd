"""The training chips that a model retains."""

import shutil
from collections import Counter
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from rangeline.shared.chips import Chip
from rangeline.shared.errors import ConflictError
from rangeline.shared.models import Manifest, Member
from rangeline.training.architectures import ARCHITECTURES
from rangeline.training.data import load_dataset
from rangeline.training.data.preprocessor_fit import fit_preprocessor
from rangeline.training.data.stored_chips import (
    FINGERPRINTS_FILE,
    encode_stored_chips,
    load_training_chips,
    read_stored_chips,
    select_balanced_subset,
)
from rangeline.training.export.ensembles import build_ensemble


def convert_to_profiles(example):
    profile = np.abs(example.chip.pixels).sum(axis=1, keepdims=True)
    return replace(example, chip=Chip(pixels=profile, kind="profiles"))


@pytest.mark.parametrize("name", ["sarnet", "rlat", "rlat-paper", "resnet18", "profiles"])
def test_stored_chips_preprocess_like_the_originals(name, sim_few, empty_store):
    examples = [replace(sim_few.examples[0], is_model_labelled=True), *sim_few.examples[1:]]
    if name == "profiles":
        name, examples = "rlat", map(convert_to_profiles, examples)
    data = replace(sim_few, examples=tuple(examples))
    preprocessor = fit_preprocessor(data, ARCHITECTURES[name].preprocessor)
    member = Member(name="network", architecture=name, preprocessor=preprocessor, chips_file="c")
    manifest = Manifest(classes=data.classes, members=(member,))
    model = empty_store.publish_model("m", manifest, {"c": encode_stored_chips(data, preprocessor)})

    stored = read_stored_chips(model)
    assert stored.fingerprint == data.fingerprint
    errors = []
    for original, restored in zip(data.examples, stored.examples, strict=True):
        assert str(restored.path) == original.path.name
        assert restored.truth == replace(original.truth, label=original.label)
        assert restored.is_model_labelled == original.is_model_labelled
        expected, actual = (preprocessor.preprocess_chip(e.chip) for e in (original, restored))
        assert actual.dtype == expected.dtype
        errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    # Quantisation occasionally rounds the centring shift to the adjacent pixel.
    assert np.quantile(errors, 0.8) < 0.04


def test_subset_is_class_balanced_and_covers_all_azimuths(sim_train):
    rare_class = sim_train.classes[0]
    rare_indices = [i for i, e in enumerate(sim_train.examples) if e.label == rare_class]
    data = sim_train.select_examples(
        sorted({*range(len(sim_train.examples))} - {*rare_indices[4:]})
    )
    subset = select_balanced_subset(data, 4 + 12 * (len(data.classes) - 1))
    counts = Counter(example.label for example in subset.examples)
    assert counts == dict.fromkeys(data.classes, 12) | {rare_class: 4}
    azimuths = [e.truth.azimuth_deg for e in subset.examples if e.label == data.classes[1]]
    assert np.diff(sorted(azimuths)).max() < 45


def test_ensemble_retains_chips_per_member_and_deduplicates_files(sim_store, sim_train):
    model = build_ensemble(["rlat", "sarnet", "sarnet"], "chips-ensemble", sim_store)
    rlat, sarnet, second_sarnet = model.manifest.members
    assert rlat.chips_file != sarnet.chips_file == second_sarnet.chips_file
    for member in rlat, sarnet:
        chips = read_stored_chips(model, member)
        assert chips.fingerprint == sim_train.fingerprint
        assert chips.examples[0].chip.pixels.shape == member.preprocessor.get_crop_shape()


def test_model_without_stored_chips_uses_its_unchanged_training_directory(
    sim_store, sim_directory, empty_store, tmp_path
):
    directory = shutil.copytree(sim_directory / "few", tmp_path / "chips")
    data = load_dataset(directory)
    selected = data.select_examples(range(0, len(data.examples), 2))
    manifest = sim_store.open_model("rlat").manifest
    manifest = msgspec.structs.replace(
        manifest,
        members=(msgspec.structs.replace(manifest.members[0], chips_file=""),),
        provenance=msgspec.structs.replace(
            manifest.provenance, data=str(directory), data_fingerprint=selected.fingerprint
        ),
    )
    fingerprints = "\n".join(example.fingerprint for example in selected.examples).encode()
    model = empty_store.publish_model("old", manifest, {FINGERPRINTS_FILE: fingerprints})
    assert read_stored_chips(model) is None
    assert load_training_chips(model).fingerprint == selected.fingerprint

    selected.examples[0].path.unlink()
    with pytest.raises(ConflictError, match=r"old@1 does not store .* now holds different chips"):
        load_training_chips(model)
    shutil.rmtree(directory)
    with pytest.raises(ConflictError, match=r"cannot be read .* Restore the training data"):
        load_training_chips(model)
