"""Uncommon patterns in a user's Lightning project."""

import math
import pickle
import sys

import pytest

import orchestrator
from orchestrator.config.resolution import compose_run
from orchestrator.errors import BundleError
from support.fitting import run_fit
from support.stores import get_metric_curve, open_mlflow_client

pytestmark = pytest.mark.usefixtures("project")
EDGE_CASE_PROJECT = (
    "model._target_=edge_cases.EdgeCaseModule",
    "data._target_=edge_cases.RandomSplitData",
    "train.epochs=2",
)


def test_test_loop_reuses_fit_setup_and_extra_state(project):
    result = orchestrator.train(EDGE_CASE_PROJECT)
    assert (result.metrics["test_leaked_count"], result.metrics["test_is_same_split"]) == (0, 1)
    assert (project / "prepare_data.log").read_text() == "call call "  # for the fit and the test
    assert len(get_metric_curve(open_mlflow_client(), result.run_id, "train_loss")) == 2


def test_module_arguments_round_trip_through_bundle():
    overrides = "model.output=softmax model.limit=inf model.options.token=cls"
    module = orchestrator.load(orchestrator.train([*EDGE_CASE_PROJECT, *overrides.split()])).network
    assert (module.output, module.limit, module.options.token) == ("softmax", math.inf, "cls")
    assert pickle.loads(pickle.dumps(module)).options == {"token": "cls"}


def test_recursive_false_leaves_nested_targets_uninstantiated():
    overrides = "model._recursive_=false model.options._target_=torch.nn.ReLU"
    module = orchestrator.load(orchestrator.train([*EDGE_CASE_PROJECT, *overrides.split()])).network
    assert module.options._target_ == "torch.nn.ReLU"


@pytest.mark.parametrize(
    ("setting", "status", "reason"),
    [
        ("model.metric_names=[val_rmse,val_mae]", "failed", "Set train.monitor"),
        ("model.metric_names=[rmse]", "failed", "Set train.monitor"),
        ("model.lr=1e30", "diverged", "a weight is not finite"),
        ("model.limit=-1", "failed", "SystemExit: bad batch"),
    ],
)
def test_module_errors_set_status_and_reason(setting, status, reason):
    outcome = run_fit(*EDGE_CASE_PROJECT, setting).result
    assert outcome.status == status
    assert reason in outcome.reason


def test_module_on_builtin_data_keeps_epochs_under_step_limit():
    run = run_fit("model._target_=edge_cases.EdgeCaseModule", "train.steps=50", "train.reports=1")
    assert run.result.best.metrics["val_rmse"] == -2


def test_bundle_has_validated_ema_weights(tmp_path):
    ema_callback = (
        "callbacks.ema={_target_:pytorch_lightning.callbacks.EMAWeightAveraging,decay:0.99}"
    )
    run = run_fit("train.epochs=2", ema_callback)
    saved = orchestrator.load(run.save(tmp_path / "bundle")).score(*run.job.data.load_arrays("val"))
    assert saved.loss == pytest.approx(run.result.best.metrics["val_loss"])


@pytest.mark.skipif(sys.platform != "linux", reason="DataLoader workers are forked only on Linux")
def test_dataloader_workers_accept_unpicklable_collate_fn(project):
    (project / "local.py").write_text(
        "import edge_cases\n"
        "from torch.utils.data import DataLoader, default_collate\n"
        "def make_unpicklable(loader):\n"
        "    collate = lambda rows: default_collate(rows)\n"
        "    options = dict(num_workers=1, collate_fn=collate)\n"
        "    return DataLoader(loader.dataset, loader.batch_size, **options)\n"
        "class WorkerData(edge_cases.RandomSplitData):\n"
        "    def train_dataloader(self):\n"
        "        return make_unpicklable(super().train_dataloader())\n"
        "    def test_dataloader(self):\n"
        "        return make_unpicklable(super().test_dataloader())\n"
    )
    result = orchestrator.train([*EDGE_CASE_PROJECT, "data._target_=local.WorkerData"])
    assert result.metrics["test_is_same_split"] == 1


def test_load_blocks_downloads_by_user_code(project, tmp_path):
    (project / "fetching.py").write_text(
        "import os, nets, torch\n"
        "def build(in_features, num_classes):\n"
        "    if os.path.exists('fetch'):\n"
        f"        torch.hub.load_state_dict_from_url('http://127.0.0.1:9/w', {str(tmp_path)!r})\n"
        "    return nets.Net(in_features, num_classes)\n"
    )
    bundle = run_fit("model._target_=fetching.build", "train.steps=1").save(tmp_path / "bundle")
    (project / "fetch").touch()
    with pytest.raises(BundleError, match="downloads are disabled"):
        orchestrator.load(bundle, trust=True)


def test_overrides_replace_groups_of_user_experiment(project):
    def compose(*overrides):
        return compose_run(["experiment=line", *overrides], project / "configs")

    assert compose("model._target_=other.Module").model.net["in_features"] == 3
    assert compose("model=resnet18").model.name == "resnet18"
    assert compose("data=mnist").data.val_size == 5000
