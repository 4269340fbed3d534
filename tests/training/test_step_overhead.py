"""The accelerated loop gives bitwise the same weights and logged values as stock Lightning."""

import copy
import importlib
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import MeanMetric

from orchestrator.errors import OrchestratorError
from orchestrator.training.acceleration.batch_loader import BatchLoader, enable_batch_fetching
from orchestrator.training.acceleration.overhead import CachedLog, DirectStep, reduce_step_overhead
from orchestrator.training.lightning_compat import is_verified_version
from orchestrator.training.trainer import suppress_lightning_output

PACKAGES = ["pytorch_lightning", "lightning.pytorch"]


class Regression:
    """A mixin for the LightningModule of either package."""

    loader_options = None

    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.mean_loss = MeanMetric()
        dataset = TensorDataset(torch.randn(50, 3), torch.randn(50, 1))
        self.train_set, self.val_set = random_split(dataset, [36, 14])

    def train_dataloader(self):
        return DataLoader(self.train_set, 8, shuffle=True, **self.loader_options or {})

    def val_dataloader(self):
        return [DataLoader(self.val_set, size, **self.loader_options or {}) for size in (4, 5)]

    def compute_loss(self, batch):
        return nn.functional.mse_loss(self.network(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.compute_loss(batch)
        self.mean_loss(loss.detach())
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        self.log("mean_loss", self.mean_loss, on_epoch=True)
        self.log("max_loss", loss[None], on_step=False, on_epoch=True, reduce_fx="max")
        self.log_dict({"index": batch_idx, "third": batch_idx / 3}, on_epoch=True, batch_size=3)
        return {"loss": loss, "index": batch_idx}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("returned_loss", (outputs or {}).get("loss", -1), on_epoch=True)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val_loss", self.compute_loss(batch), on_step=True)
        self.log(f"val_index_{dataloader_idx}", batch_idx, add_dataloader_idx=False)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class SkipsBatches(Regression):
    def training_step(self, batch):
        return None if self.global_step % 3 == 1 else self.compute_loss(batch)


class ReevaluatesClosure(Regression):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)


class OverridesHooks(Regression):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [2 * batch[0], batch[1]]

    def on_before_optimizer_step(self, optimizer):
        self.network[0].weight.grad.mul_(0.5)
        self.log("gradient_norm", self.network[0].weight.grad.norm())


class OptimizesManually(Regression):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx)["loss"])
        self.optimizers().step()


class UsesWorkers(Regression):
    @property
    def loader_options(self):
        return {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}


def build_fit(package, mixin, is_accelerated, **options):
    lightning = importlib.import_module(package)
    logged = []

    class Logger(lightning.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            logged.append((step, dict(metrics)))

    torch.manual_seed(0)
    module = type("Module", (mixin, lightning.LightningModule), {})()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        logger=Logger(),
        log_every_n_steps=2,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    if is_accelerated:
        enable_batch_fetching(trainer.strategy)
        reduce_step_overhead(trainer, lightning)
    return trainer, module, logged


def record_fit(package, mixin, is_accelerated, **options):
    with suppress_lightning_output():
        trainer, module, logged = build_fit(package, mixin, is_accelerated, **options)
        trainer.fit(module)
    return {
        "weights": [weight.tolist() for weight in module.parameters()],
        "logged": logged,
        "callback_metrics": {name: v.item() for name, v in trainer.callback_metrics.items()},
        "progress": trainer.fit_loop.state_dict(),
        "rng": torch.rand(()).item(),
    }


@pytest.mark.parametrize("package", PACKAGES)
def test_installed_lightning_is_verified(package):
    assert is_verified_version(importlib.import_module(package))


@pytest.mark.parametrize(
    ("package", "mixin", "options"),
    [
        (PACKAGES[1], Regression, {}),
        (PACKAGES[0], Regression, {"gradient_clip_val": 0.1, "precision": "bf16-mixed"}),
        (PACKAGES[0], Regression, {"accumulate_grad_batches": 2, "val_check_interval": 2}),
        *(
            (PACKAGES[0], mixin, {})
            for mixin in (SkipsBatches, ReevaluatesClosure, OverridesHooks, OptimizesManually)
        ),
        (PACKAGES[0], UsesWorkers, {}),
    ],
)
def test_fit_is_bitwise_identical_to_stock(package, mixin, options):
    assert record_fit(package, mixin, True, **options) == record_fit(
        package, mixin, False, **options
    )


def test_callback_hooks_and_weight_averaging_match_stock():
    lightning = importlib.import_module(PACKAGES[0])

    class ScaleGradients(lightning.Callback):
        def on_after_backward(self, trainer, module):
            module.network[0].weight.grad.mul_(0.1)

    for make_callback in (ScaleGradients, lightning.callbacks.EMAWeightAveraging):
        results = [
            record_fit(PACKAGES[0], Regression, is_accelerated, callbacks=[make_callback()])
            for is_accelerated in (True, False)
        ]
        assert results[0] == results[1]


@pytest.mark.parametrize("package", PACKAGES)
def test_replacements_apply_during_fit_and_are_removed_after_error(package):
    observed = {}

    class RaisesInValidation(Regression):
        def on_validation_end(self):
            if self.global_step:
                loop = self.trainer.fit_loop.epoch_loop
                observed["types"] = [
                    type(replaced) for replaced in (self.log, loop.automatic_optimization.run)
                ] + [type(self.trainer.train_dataloader)]
                raise KeyError("stop")

    with suppress_lightning_output():
        trainer, module, _ = build_fit(package, RaisesInValidation, True)
        with pytest.raises(KeyError, match="stop"):
            trainer.fit(module)
    assert observed["types"] == [CachedLog, DirectStep, BatchLoader]
    assert "log" not in vars(module)
    assert "batch_to_device" not in vars(trainer.strategy)
    assert not [name for name in vars(trainer.optimizers[0]) if "health_check" in name]


def test_module_can_be_copied_and_pickled_during_fit(monkeypatch):
    copies = []

    class CopiesItself(Regression):
        def on_validation_end(self):
            if self.global_step == 5:
                copies.extend([copy.deepcopy(self), pickle.loads(pickle.dumps(self))])

    with suppress_lightning_output():
        trainer, module, _ = build_fit(PACKAGES[0], CopiesItself, True)
        monkeypatch.setattr(type(module), "__module__", "builtins")
        monkeypatch.setattr("builtins.Module", type(module), raising=False)
        trainer.fit(module)
    assert [duplicate.log.args for duplicate in copies] == [(copies[0],), (copies[1],)]


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda log: log("value", torch.zeros(2)), "single element"),
        (lambda log: log("value", "text"), "cannot be logged"),
        (lambda log: log("value", 1.0, on_epoch=True), "different arguments"),
    ],
)
def test_invalid_log_call_raises_after_valid_ones(invalid_call, message):
    class LogsInvalidValue(Regression):
        def training_step(self, batch, batch_idx):
            invalid_call(self.log) if batch_idx == 3 else self.log("value", 1.0)
            return self.compute_loss(batch)

    with pytest.raises(Exception, match=message):
        record_fit(PACKAGES[0], LogsInvalidValue, True)


def test_missing_private_name_raises():
    with suppress_lightning_output():
        trainer, module, _ = build_fit(PACKAGES[0], Regression, True)
        del trainer.fit_loop.epoch_loop.automatic_optimization._skip_backward
        with pytest.raises(OrchestratorError, match=r"no Trainer.*_skip_backward"):
            trainer.fit(module)
