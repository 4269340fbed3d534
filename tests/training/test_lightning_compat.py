"""`lightning_compat` raises if a private name is gone, and no other module uses such names."""

import ast
import importlib
import signal
from contextlib import nullcontext
from functools import reduce
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator import training
from orchestrator.errors import OrchestratorError
from orchestrator.training import lightning_compat
from orchestrator.training.lightning_compat import LoopStage
from orchestrator.training.trainer import suppress_lightning_output
from support.fitting import run_fit


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def trainer(request):
    with suppress_lightning_output():
        return importlib.import_module(request.param).Trainer(accelerator="cpu", logger=False)


@pytest.fixture
def remove_attribute(trainer, monkeypatch):
    """Simulate a release of Lightning without the attribute at a dotted path from the trainer."""

    def remove(path):
        *parent_names, name = path.split(".")
        parent = reduce(getattr, parent_names, trainer)
        for owner in (parent, *type(parent).__mro__):
            if name in vars(owner):
                monkeypatch.delattr(owner, name)

    return remove


def test_check_raises_for_missing_checkpointing_attribute(trainer, remove_attribute, monkeypatch):
    for path in lightning_compat.CHECKPOINTING_ATTRIBUTES:
        lightning_compat.check_trainer_attributes(trainer)
        remove_attribute(path)
        with pytest.raises(OrchestratorError, match=f"Lightning has no Trainer.{path}"):
            lightning_compat.check_trainer_attributes(trainer)
        monkeypatch.undo()


@pytest.mark.parametrize("stage", LoopStage)
def test_wrap_loop_stage_raises_for_missing_method(trainer, remove_attribute, stage):
    remove_attribute(stage.value)
    with pytest.raises(OrchestratorError, match=f"has no Trainer.{stage.value}"):
        lightning_compat.wrap_loop_stage(trainer, stage, nullcontext)


@pytest.mark.parametrize(
    "path",
    ["_signal_connector.register_signal_handlers", "fit_loop.epoch_loop._broadcast_sigterm_tensor"],
)
def test_disable_sigterm_handling_raises_for_missing_method(trainer, remove_attribute, path):
    remove_attribute(path)
    with pytest.raises(OrchestratorError, match=f"has no Trainer.{path}"):
        lightning_compat.disable_sigterm_handling(trainer)


def test_override_method_raises_for_missing_method():
    override = lightning_compat.override_method((SimpleNamespace(), "profile"), print)
    with pytest.raises(OrchestratorError, match=r"has no SimpleNamespace\.profile"), override:
        pass


def test_metric_setters_raise_for_missing_attribute():
    with pytest.raises(OrchestratorError, match=r"TorchMetrics has no .*_to_sync"):
        lightning_compat.set_metric_synced(SimpleNamespace(), False)
    with pytest.raises(OrchestratorError, match=r"TorchMetrics has no .*_update_count"):
        lightning_compat.set_metric_state(SimpleNamespace(), {"_update_count": 1})


def test_fit_keeps_callers_sigterm_handler():
    expected, handlers = signal.getsignal(signal.SIGTERM), set()
    run = run_fit(
        "train.steps=2", on_event=lambda event: handlers.add(signal.getsignal(signal.SIGTERM))
    )
    assert run.validations
    assert handlers == {expected}


def test_loop_objects_are_used_only_in_lightning_compat():
    """Ruff's SLF001 covers underscore names; the loops are private but have no underscore."""
    loop_names = {"fit_loop", "validate_loop", "test_loop", "predict_loop", "epoch_loop"}
    users = {
        path.name
        for path in Path(training.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in loop_names
    }
    assert users == {"lightning_compat.py"}
