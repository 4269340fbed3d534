"""Loading of valid, corrupt and newer bundles."""

import json
import shutil

import pytest
import torch
from data.writers import make_pixels

import orchestrator
from orchestrator.errors import BundleError, ConfigError
from orchestrator.inference.bundle import read_bundle, serialize_bundle


@pytest.fixture
def bundle_copy(idx_model, tmp_path):
    return shutil.copytree(idx_model.bundle, tmp_path / "copy")


def edit_metadata(bundle, mutate):
    metadata = json.loads((bundle / "bundle.json").read_text())
    mutate(metadata)
    (bundle / "bundle.json").write_text(json.dumps(metadata))


@pytest.mark.parametrize("fixture_name", ["image_model", "table_model"])
def test_bundle_round_trip_is_byte_identical(request, fixture_name):
    bundle = request.getfixturevalue(fixture_name).bundle
    metadata, network, code = read_bundle(bundle)
    files = {file.name: file.read_bytes() for file in bundle.iterdir()}
    assert serialize_bundle(metadata, network.state_dict(), code) == files
    assert json.loads(files["bundle.json"])["format_version"] == 1


def test_load_needs_no_home_directory_and_preserves_rng_state(idx_model, bundle_copy, fresh_home):
    rng_state, images = torch.get_rng_state(), make_pixels(3)
    assert orchestrator.load(bundle_copy).predict(images) == idx_model.model.predict(images)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not list(fresh_home.iterdir())


CORRUPTIONS = {
    "missing weights": lambda bundle: (bundle / "weights.safetensors").unlink(),
    "truncated weights": lambda bundle: (bundle / "weights.safetensors").write_bytes(b"\x10\0"),
    "invalid JSON": lambda bundle: (bundle / "bundle.json").write_text("{"),
    "JSON list": lambda bundle: (bundle / "bundle.json").write_text("[]"),
    "wrong class count": lambda bundle: edit_metadata(
        bundle, lambda metadata: metadata["classes"].pop()
    ),
    "wrong mean length": lambda bundle: edit_metadata(
        bundle, lambda metadata: metadata["preprocessing"].update(mean=[1, 2])
    ),
    "wrong target": lambda bundle: edit_metadata(
        bundle, lambda metadata: metadata["model"].update(_target_="print")
    ),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_load_rejects_corrupt_bundle(bundle_copy, corruption):
    CORRUPTIONS[corruption](bundle_copy)
    with pytest.raises(BundleError, match="copy is corrupt"):
        orchestrator.load(bundle_copy)


def test_trust_error_names_runs_directory_and_target(bundle_copy, fresh_home):
    edit_metadata(bundle_copy, lambda metadata: metadata.update(model={"_target_": "nets.Net"}))
    with pytest.raises(BundleError, match=r"runs code: nets\.Net.*--trust") as error:
        orchestrator.load(bundle_copy)
    assert f"is outside {fresh_home.resolve() / 'runs'}" in str(error.value)


def test_load_rejects_newer_format_version(bundle_copy):
    edit_metadata(bundle_copy, lambda metadata: metadata.update(format_version=2, new_key=1))
    with pytest.raises(BundleError, match="newer orchestrator"):
        orchestrator.load(bundle_copy)


def test_evaluate_accepts_missing_data_setting_and_rejects_invalid_one(bundle_copy):
    edit_metadata(bundle_copy, lambda metadata: metadata["data_settings"].pop("max_bad_share"))
    assert orchestrator.evaluate(bundle_copy, quiet=True).total == 50
    edit_metadata(bundle_copy, lambda metadata: metadata["data_settings"].update(val_size="half"))
    with pytest.raises(BundleError, match="data_settings is invalid"):
        orchestrator.evaluate(bundle_copy, quiet=True)


def test_load_rejects_invalid_path_and_training_overrides(idx_model, tmp_path):
    with pytest.raises(BundleError, match=r"has no bundle\.json"):
        orchestrator.load(tmp_path)
    with pytest.raises(BundleError, match="not a directory, a run ID"):
        orchestrator.load(tmp_path / "absent")
    with pytest.raises(ConfigError, match=r"Cannot override model\.hidden"):
        orchestrator.load(idx_model.bundle, ["model.hidden=3"])
