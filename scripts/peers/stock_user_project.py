"""Trains `user_project` with stock Lightning, or sweeps its learning rate with Ray Tune."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import MLFlowLogger
from user_project import Classifier, MnistData


def run_fit(
    arguments: argparse.Namespace,
    lr: float,
    logger: object,
    report_accuracy: Callable[[float], None],
) -> None:
    class Report(pl.Callback):
        def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
            report_accuracy(trainer.callback_metrics["val_acc"].item())

    pl.seed_everything(arguments.seed)
    trainer = pl.Trainer(
        max_epochs=arguments.epochs,
        devices=1,
        logger=logger,
        callbacks=[Report()],
        enable_progress_bar=False,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier(lr), MnistData(arguments.mnist, num_workers=arguments.num_workers))


def run_single(arguments: argparse.Namespace) -> float:
    accuracies = []

    def report_accuracy(accuracy: float) -> None:
        accuracies.append(accuracy)
        print(f"epoch {len(accuracies)}", file=sys.stderr, flush=True)  # times the epochs

    run_fit(arguments, arguments.lr[0], False, report_accuracy)
    return max(accuracies)


def run_trial(config: dict[str, float], arguments: argparse.Namespace, tracking_uri: str) -> None:
    from ray import tune

    logger = MLFlowLogger(tracking_uri=tracking_uri)
    run_fit(arguments, config["lr"], logger, lambda accuracy: tune.report({"val_acc": accuracy}))


def run_sweep(arguments: argparse.Namespace) -> float:
    import ray
    from ray import tune

    tracking_uri = f"sqlite:///{Path('mlflow.db').resolve()}"
    # The store is created first, because two trials would race to create it.
    MLFlowLogger(tracking_uri=tracking_uri).experiment  # noqa: B018
    ray.init("local", include_dashboard=False, log_to_driver=False)
    trainable = tune.with_parameters(run_trial, arguments=arguments, tracking_uri=tracking_uri)
    gpu_fraction = min(1, torch.cuda.device_count() / (os.cpu_count() or 1))
    results = tune.Tuner(
        tune.with_resources(trainable, {"cpu": 1, "gpu": gpu_fraction}),
        param_space={"lr": tune.grid_search(arguments.lr)},
        tune_config=tune.TuneConfig(metric="val_acc", mode="max", reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(Path("results").resolve()), verbose=0),
    ).fit()
    if results.errors:
        raise results.errors[0]
    return results.get_best_result(scope="all").metrics_dataframe["val_acc"].max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", help="a directory with the gzipped IDX files")
    parser.add_argument("--lr", type=float, nargs="+", required=True, help="several make a sweep")
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--num-workers", type=int, default=0)
    arguments = parser.parse_args()
    accuracy = run_sweep(arguments) if len(arguments.lr) > 1 else run_single(arguments)
    print(json.dumps({"metrics": {"val_acc": accuracy}}))


if __name__ == "__main__":
    main()
