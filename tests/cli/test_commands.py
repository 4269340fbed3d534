import os
import subprocess
import sys

import pytest
import yaml

import orchestrator
from support.commands import run_cli, run_cli_json


def get_imported_modules(*arguments, status=0):
    process = run_cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, status=status)
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


def test_heavy_imports_are_lazy():
    assert not get_imported_modules("--help") & {"torch", "numpy", "hydra", "pydantic", "mlflow"}
    heavy_modules = {"torch", "mlflow", "ray", "pandas"}
    assert not get_imported_modules("config", "show") & heavy_modules
    assert not get_imported_modules("sweep", "seed=x", status=2) & heavy_modules
    train_modules = get_imported_modules("train", "train.epochs=1")
    assert "pytorch_lightning" in train_modules
    assert not train_modules & {"ray", "optuna", "scipy.signal"}


def test_public_names_resolve_without_cluster_or_serving_libraries():
    script = "import sys, orchestrator; orchestrator.train; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not modules & {"torch", "ray", "boto3", "fastapi", "mlflow"}
    for name in orchestrator.__all__:
        assert getattr(orchestrator, name).__name__ == name


def test_file_left_open_by_user_code_is_flushed(project):
    (project / "logged_net.py").write_text(
        "import nets\n"
        "FILE = open('logged_net.txt', 'w')\n"
        "def build(in_features, num_classes):\n"
        "    FILE.write('built ')\n"
        "    return nets.Net(in_features, num_classes)\n"
    )
    process = run_cli("train", "model._target_=logged_net.build", "train.steps=1")
    assert (project / "logged_net.txt").read_text().startswith("built")
    assert process.stderr.endswith("at that address.\n")


def test_invalid_settings_exit_with_status_2_before_any_work(fresh_home):
    process = run_cli("train", "optim.lrr=1", "train.epochs=0", "--json", status=2)
    assert process.stdout == ""
    assert process.stderr.splitlines() == [
        "Error: 2 errors in the settings:",
        "  - optim.lrr is not a setting. Did you mean optim.lr?",
        "  - train.epochs=0: must be greater than or equal to 1.",
    ]
    assert not list(fresh_home.iterdir())


def test_config_list_includes_user_options(tmp_path):
    (tmp_path / "optim").mkdir()
    (tmp_path / "optim/low_lr.yaml").write_text("# [bold]Slow[/bold]\ndefaults: [sgd]\nlr: 0.001")
    groups = run_cli_json("config", "list", "--config-dir", tmp_path)
    assert {"digits", "mnist_mlp"} <= groups["experiment"].keys()
    assert "[bold]Slow[/bold]" in run_cli("config", "list", "--config-dir", tmp_path).stdout


def test_config_show_output_round_trips_as_experiment(tmp_path):
    printed_yaml = run_cli("config", "show", "experiment=cifar10_cnn", "optim.lr=0.1,0.01").stdout
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/saved.yaml").write_text(f"# @package _global_\n{printed_yaml}")
    reloaded = run_cli_json("config", "show", "experiment=saved", "--config-dir", tmp_path)
    assert reloaded == yaml.safe_load(printed_yaml)
    assert reloaded["sweep"]["space"] == {"optim.lr": "choice(0.1,0.01)"}


@pytest.mark.ray
def test_doctor_reports_passing_and_failing_checks():
    checks = {check["name"]: check["ok"] for check in run_cli_json("doctor")}
    assert checks == dict.fromkeys(["packages", "home", "device", "tracking", "ray", "aws"], True)
    results = orchestrator.doctor(["tracking.uri=nonsense://x", "compute.address=nowhere"])
    assert [check.name for check in results if not check.ok] == ["tracking", "ray"]


def test_python_api_works_without_main_guard_and_off_main_thread(tmp_path):
    (tmp_path / "script.py").write_text(
        "import concurrent.futures, orchestrator\n"
        "pool = concurrent.futures.ThreadPoolExecutor()\n"
        "print(pool.submit(orchestrator.train, ['train.epochs=1']).result().status)\n"
    )
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output == "finished\n"
