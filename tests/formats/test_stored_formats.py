"""Opens version 1 of the bundle, journal and checkpoint formats. Never rewrite these fixtures."""

import json
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.config.resolution import resolve_specs
from orchestrator.config.unresolved import UnresolvedConfig
from support.fitting import run_packed_fit

CHECKPOINTS_1 = Path(__file__).with_name("checkpoints-1")
# Each member's overrides, and its losses in the uninterrupted run that wrote the checkpoint.
EXPECTED_1 = json.loads((CHECKPOINTS_1 / "expected.json").read_text())


def test_bundle_1_evaluates_to_released_loss():
    evaluation = orchestrator.evaluate(Path(__file__).with_name("bundle-1"), quiet=True)
    assert evaluation.loss == pytest.approx(0.16455, abs=1e-4)


def test_pack_of_two_in_journal_1_resumes_halfway(fresh_home, capsys):
    shutil.copytree(Path(__file__).with_name("sweep-1"), fresh_home, dirs_exist_ok=True)
    sweep = orchestrator.resume("5aae60b7")
    assert "Resuming after step 46" in capsys.readouterr().err
    losses = [trial.metrics["val_loss"] for trial in orchestrator.runs(sweep.run_id).trials]
    assert losses == pytest.approx([0.37588, 1.44018], abs=1e-4)


def test_journal_1_keeps_its_hardware_settings():
    (journal,) = Path(__file__).with_name("sweep-1").glob("journals/*/records.jsonl")
    records = map(json.loads, journal.read_text().splitlines())
    states = (record["memo"] for record in records if "memo" in record)
    config_text = next(state["brief"] for state in states if state["kind"] == "plan")
    spec = resolve_specs("sweep", UnresolvedConfig.from_yaml(config_text))[0]
    assert (spec.compute.compile, spec.compute.cuda_graphs) == (False, False)
    assert (spec.compute.gpu_share, spec.data.jpeg_decoder) == (1, "cpu")


@pytest.mark.parametrize("name", EXPECTED_1)
def test_classifier_checkpoint_1_resumes_to_released_losses(project, name):
    members, checkpoint = EXPECTED_1[name], (CHECKPOINTS_1 / f"{name}.pt").read_bytes()
    runs = run_packed_fit([m["overrides"].split() for m in members], checkpoint=checkpoint)
    assert runs[-1].result.status == "finished", runs[-1].result.traceback
    assert 0 < len(runs[-1].validations) < len(members[-1]["val_loss"])
    for run, expected in zip(runs, members, strict=True):
        for metric in ("train_loss", "val_loss") if run.validations else ():
            remaining = expected[metric][-len(run.validations) :]
            assert run.get_curve(metric) == pytest.approx(remaining, rel=1e-4)
