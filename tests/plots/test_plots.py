"""The plots and other artifacts that a run and a sweep log to MLflow."""

import io
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from data.writers import make_image_files, write_files
from PIL import Image

import orchestrator
from orchestrator.config.resolution import compose_run
from orchestrator.driver import run_plots
from orchestrator.plots import figures
from support.fitting import build_job
from support.stores import open_mlflow_client

RUN_PLOTS = {"curves.png", "confusion.png", "mistakes.png"}
SPECIAL_CLASSES = ("$5-$10 \\frac", "<b>猫\x1b")


@pytest.fixture
def plot_text(monkeypatch):
    """Return a list that collects each line of text in the rendered plots."""
    lines, canvas_class = [], figures.FigureCanvasAgg

    def record_text(figure):
        artists = figure.findobj(lambda artist: hasattr(artist, "get_text"))
        lines.extend(line for artist in artists for line in artist.get_text().splitlines())
        return canvas_class(figure)

    monkeypatch.setattr(figures, "FigureCanvasAgg", record_text)
    return lines


def list_plots(run):
    files = open_mlflow_client().list_artifacts(run.run_id, "pictures")
    return {file.path.removeprefix("pictures/") for file in files}


def test_image_run_logs_plots_datasets_and_system_metrics(tmp_path, plot_text):
    files = make_image_files("train/", classes=SPECIAL_CLASSES) | make_image_files(
        "test/", 3, classes=SPECIAL_CLASSES
    )
    files[f"test/{SPECIAL_CLASSES[0]}/misfiled.png"] = files[f"test/{SPECIAL_CLASSES[1]}/0.png"]
    data = f"data.path={write_files(tmp_path / 'pets', files)}"
    run = orchestrator.train([data, "optim.lr=0.01", "train.epochs=8"], quiet=True)
    assert run.name == "pets lr=0.01 epochs=8"
    assert list_plots(run) == RUN_PLOTS
    assert {"6 of 7 correct on the test split (85.71%)", "misfiled.png", SPECIAL_CLASSES[0]} <= set(
        plot_text
    )
    mlflow_run = open_mlflow_client().get_run(run.run_id)
    best_epoch = int(mlflow_run.data.metrics["best_epoch"])
    assert f"val_acc at the best epoch, {best_epoch}: 100.00%" in plot_text
    mosaic = Path(
        open_mlflow_client().download_artifacts(run.run_id, "pictures/mistakes.png", tmp_path)
    )
    assert Image.open(io.BytesIO(mosaic.read_bytes())).getpixel((80, 120)) == (100, 0, 0)

    sizes = {
        item.tags[0].value: json.loads(item.dataset.profile)
        for item in mlflow_run.inputs.dataset_inputs
    }
    assert sizes == {
        "training": {"num_rows": 18},
        "validation": {"num_rows": 2},
        "testing": {"num_rows": 7},
    }
    assert mlflow_run.data.metrics["system/process_memory_usage_megabytes"] > 100


def test_table_sweep_logs_plots_and_best_config(tmp_path, plot_text):
    rows = [f"{n % 9 - 4},{'ab'[n % 2]},{'yes' if n * 7 % 11 > 4 else 'no'}" for n in range(120)]
    (tmp_path / "t.csv").write_text("\n".join(["size,plan,churn", *rows]))
    fixed = [f"data.path={tmp_path / 't.csv'}", "data.target=churn", "train.epochs=3"]
    space = ["optim=sgd", "optim.lr=0.01,0.1,1e30", "model.hidden=[4],[8,8]", "sweep.top=2"]
    sweep = orchestrator.sweep([*fixed, *space], quiet=True)
    assert sweep.trials[1].name == "t #2 lr=0.01 hidden=[8,8]"
    sweep_plots = {"leaderboard.png", "progress.png", "parallel_coordinates.png", "importances.png"}
    assert list_plots(sweep) == sweep_plots | {f"winner_{name}" for name in RUN_PLOTS}
    assert [list_plots(trial) for trial in sweep.leaderboard] == [RUN_PLOTS] * 2 + [set()] * 4
    assert sum("correct on the test split" in line for line in plot_text) == 1
    assert sum("correct on the validation split" in line for line in plot_text) == 1
    assert {"no result, or outlier", "a", "-4"} <= set(plot_text)

    (directory := tmp_path / "experiment").mkdir()
    open_mlflow_client().download_artifacts(sweep.run_id, "winner.yaml", directory)
    best_spec = build_job(*fixed, "optim=sgd", *shlex.split(sweep.train_command)[-2:]).spec
    assert (best_spec.optim.lr, list(best_spec.model.hidden)) == tuple(sweep.best.params.values())
    assert compose_run(shlex.split(sweep.train_command)[2:]) == best_spec
    experiment_spec = compose_run(["experiment=winner", "name=null"], tmp_path)
    assert experiment_spec.model_copy(update={"name": None}) == best_spec


def test_plotting_error_does_not_fail_run(monkeypatch, capsys):
    monkeypatch.setattr(run_plots, "plot_confusion_matrix", lambda *_: np.ones(2) @ np.ones(3))
    assert orchestrator.train(["train.epochs=1"]).status == "finished"
    assert "The plots could not be drawn" in capsys.readouterr().err
