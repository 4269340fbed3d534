"""Activating a snapshot leaves the caller's imports as they were."""

import importlib
import pickle
import sys

import pytest

from orchestrator.usercode.importing import activate_snapshot, restore_user_modules
from orchestrator.usercode.instantiation import instantiate
from orchestrator.usercode.snapshot import create_snapshot

MODULE = "snapshot_example"


@pytest.fixture
def snapshot(tmp_path):
    (tmp_path / f"{MODULE}.py").write_text("class Net:\n    version = 1\n")
    yield create_snapshot([f"{MODULE}.Net"], tmp_path)
    sys.modules.pop(MODULE, None)


def test_activate_snapshot_restores_path_and_callers_module(snapshot, tmp_path, monkeypatch):
    (tmp_path / f"{MODULE}.py").write_text("class Net:\n    version = 22\n")
    monkeypatch.syspath_prepend(tmp_path)
    callers_module, path = importlib.import_module(MODULE), list(sys.path)
    with activate_snapshot(snapshot):
        assert importlib.import_module(MODULE).Net.version == 1
    assert (sys.modules[MODULE], sys.path) == (callers_module, path)


def test_snapshot_objects_are_picklable_after_block(snapshot):
    with activate_snapshot(snapshot):
        network = importlib.import_module(MODULE).Net()
    assert type(pickle.loads(pickle.dumps(network))) is type(network)


def test_restore_user_modules_removes_only_modules_added_in_block(snapshot):
    with restore_user_modules(), activate_snapshot(snapshot):
        module = importlib.import_module(MODULE)
    assert MODULE not in sys.modules

    with activate_snapshot(snapshot):  # as `load` does
        assert importlib.import_module(MODULE) is module
    with restore_user_modules(), activate_snapshot(snapshot):
        pass
    assert sys.modules[MODULE] is module


def test_config_section_keeps_stored_pickle_path():
    section = instantiate({"width": 3}, "model")
    assert b"orchestrator.usercode.calling\n_Section\n" in pickle.dumps(section, protocol=0)
    assert pickle.loads(pickle.dumps(section)).width == 3
