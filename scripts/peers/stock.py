"""Lightning, MLflow and Ray Tune, the way their documentation writes them.

stock.py TASK_FILE LOADER_WORKERS...

Given several numbers of workers, it trains with each and prints the result of the fastest.
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytorch_lightning as pl
import torch
from loky import cpu_count
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import MLFlowLogger
from task import (
    build_network,
    build_optimizer,
    compute_seconds_per_epoch,
    print_fastest,
    read_table,
    read_task,
)
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from torchvision import datasets, transforms
from torchvision.transforms import v2


class Classifier(pl.LightningModule):
    def __init__(self, task: SimpleNamespace, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters("lr")
        self.task = task
        self.network = self.create_network()

    def create_network(self) -> nn.Module:
        return build_network(self.task)

    def compute_loss(self, batch: list[torch.Tensor], split: str) -> torch.Tensor:
        inputs, labels = batch
        logits = self.network(inputs)
        loss = nn.functional.cross_entropy(logits, labels)
        self.log(f"{split}_loss", loss)
        self.log(f"{split}_acc", (logits.argmax(1) == labels).float().mean())
        return loss

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.compute_loss(batch, "train")

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.compute_loss(batch, "val")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self.task, self.network, self.hparams.lr)


class PhotoClassifier(Classifier):
    """The `imagenet` recipe: a timm network, mixup or cutmix, and a cosine schedule."""

    def __init__(self, task: SimpleNamespace, lr: float) -> None:
        super().__init__(task, lr)
        mixup = v2.MixUp(alpha=task.data.augment.mixup, num_classes=task.classes)
        cutmix = v2.CutMix(alpha=task.data.augment.cutmix, num_classes=task.classes)
        self.mix = v2.RandomChoice([mixup, cutmix])

    def create_network(self) -> nn.Module:
        import timm

        return timm.create_model(self.task.model.name, num_classes=self.task.classes)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = self.mix(*batch)
        loss = nn.functional.cross_entropy(
            self.network(inputs), targets, label_smoothing=self.task.train.label_smoothing
        )
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> dict[str, object]:
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer,
            self.hparams.lr,
            steps,
            pct_start=self.task.optim.warmup,
            cycle_momentum=False,
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


class EpochTimer(pl.Callback):
    """The throughput omits each epoch's first batch, which waits for the workers to start."""

    def __init__(self) -> None:
        self.epoch_end_times: list[float] = []
        self.samples_per_second = self.start_time = 0.0  # of the latest epoch
        self.sample_count = 0

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, _: object, batch: list, index: int
    ) -> None:
        self.sample_count += len(batch[0])
        if index == 0 or trainer.is_last_batch:
            if module.on_gpu:
                torch.cuda.synchronize()
            now = time.perf_counter()
            self.samples_per_second = self.sample_count / (now - self.start_time)
            self.start_time, self.sample_count = now, 0

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.epoch_end_times.append(time.perf_counter())


def open_photos(task: SimpleNamespace, training: bool) -> Dataset:
    size, split = task.shape[1], task.rows.train if training else task.rows.val
    steps = [transforms.Resize(size), transforms.CenterCrop(size)]
    if training:
        crop = transforms.RandomResizedCrop(size, (task.data.augment.crop, 1))
        steps = [crop, transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(task.mean, task.std)]
    images = datasets.ImageFolder(split.root, transforms.Compose(steps))
    index_by_path = {path: index for index, (path, _) in enumerate(images.samples)}
    return Subset(images, [index_by_path[f"{split.root}/{name}"] for name in split.names])


def open_split(task: SimpleNamespace, training: bool) -> Dataset:
    if task.kind == "photos":
        return open_photos(task, training)
    return Subset(open_dataset(task, training), task.rows.train if training else task.rows.val)


def open_dataset(task: SimpleNamespace, training: bool) -> Dataset:
    if task.kind == "table":
        return TensorDataset(*read_table(task))
    steps = [transforms.ToTensor(), transforms.Normalize(task.mean, task.std)]
    if task.kind == "idx":
        return datasets.MNIST(task.source, transform=transforms.Compose(steps))
    augment = task.data.augment
    if training and augment.flip:
        steps.insert(0, transforms.RandomHorizontalFlip())
    if training and augment.rotation:
        steps.insert(0, transforms.RandomRotation(augment.rotation))
    resize = transforms.Resize(task.shape[1:])
    return datasets.ImageFolder(task.source, transforms.Compose([resize, *steps]))


def fit(task: SimpleNamespace, lr: float, num_workers: int, store: str, **options: object) -> None:
    loader_options = {
        "batch_size": task.data.batch_size,
        "num_workers": num_workers,
        "persistent_workers": num_workers > 0,
        "pin_memory": torch.cuda.is_available(),
    }
    train = DataLoader(open_split(task, True), shuffle=True, **loader_options)
    val = DataLoader(open_split(task, False), **loader_options)
    module = (PhotoClassifier if task.kind == "photos" else Classifier)(task, lr)
    if task.kind == "photos" and torch.cuda.is_available():  # as Lightning's speed guide advises
        options |= {"precision": "bf16-mixed", "benchmark": True}
    logger = MLFlowLogger(tracking_uri=store)
    trainer = pl.Trainer(max_epochs=task.train.epochs, devices=1, logger=logger, **options)
    trainer.fit(module, train, val)


def time_fit(task: SimpleNamespace, num_workers: int, store: str) -> dict[str, float]:
    pl.seed_everything(task.seed)
    best, timer = ModelCheckpoint(monitor="val_acc", mode="max"), EpochTimer()
    fit(task, task.optim.lr, num_workers, store, callbacks=[best, timer])
    return {
        "val_acc": best.best_model_score.item(),
        "seconds_per_epoch": compute_seconds_per_epoch(timer.epoch_end_times),
        "samples_per_second": timer.samples_per_second,
    }


def run_trial(
    config: dict[str, float], task: SimpleNamespace, num_workers: int, store: str
) -> None:
    from ray import tune

    class Report(pl.Callback):
        def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
            tune.report({"val_acc": trainer.callback_metrics["val_acc"].item()})

    trainer_options = {"enable_progress_bar": False, "enable_checkpointing": False}
    fit(task, config["lr"], num_workers, store, callbacks=[Report()], **trainer_options)


def run_sweep(task: SimpleNamespace, num_workers: int, store: str) -> float:
    import ray
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    class StopAll(tune.Stopper):
        is_reached = False

        def __call__(self, trial_id: str, result: dict[str, float]) -> bool:
            self.is_reached |= result["val_acc"] >= task.sweep.stop_at
            return self.is_reached

        def stop_all(self) -> bool:
            return self.is_reached

    search, stop = {}, None
    space = {"lr": tune.grid_search(task.rates)}
    if task.sweep.stop_at:
        space, stop = {"lr": tune.loguniform(*task.rates)}, StopAll()
        search = {
            "num_samples": task.sweep.trials,
            "max_concurrent_trials": cpu_count(),  # or TPE is asked before it has results
            "search_alg": OptunaSearch(seed=task.seed),
            "scheduler": ASHAScheduler(
                max_t=task.train.epochs, grace_period=task.grace, reduction_factor=3
            ),
        }
    # The store is created first, because two trials would race to create it.
    MLFlowLogger(tracking_uri=store).experiment  # noqa: B018
    ray.init("local", include_dashboard=False, log_to_driver=False)
    trainable = tune.with_parameters(run_trial, task=task, num_workers=num_workers, store=store)
    gpus = torch.cuda.device_count() / cpu_count()
    results = tune.Tuner(
        tune.with_resources(trainable, {"cpu": 1, "gpu": min(1, gpus)}),
        param_space=space,
        tune_config=tune.TuneConfig(metric="val_acc", mode="max", reuse_actors=True, **search),
        run_config=tune.RunConfig(
            storage_path=str(Path("results").resolve()), stop=stop, verbose=0
        ),
    ).fit()
    if results.errors:
        raise results.errors[0]
    return results.get_best_result(scope="all").metrics_dataframe["val_acc"].max()


def main() -> None:
    task, settings = read_task(sys.argv[1]), [int(setting) for setting in sys.argv[2:]]
    store = f"sqlite:///{Path('mlflow.db').resolve()}"
    if task.rates:
        pl.seed_everything(task.seed)
        print(json.dumps({"val_acc": run_sweep(task, settings[0], store)}))
    else:
        print_fastest({num_workers: time_fit(task, num_workers, store) for num_workers in settings})


if __name__ == "__main__":
    main()
