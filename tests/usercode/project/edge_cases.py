"""Patterns from real Lightning projects that a trainer must support."""

import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, random_split


class RandomSplitData(pl.LightningDataModule):
    """Consumes random numbers in its first `prepare_data` only, and splits randomly in `setup`."""

    def prepare_data(self):
        with Path("prepare_data.log").open("a") as log:
            log.write("call ")
        if Path("prepare_data.log").read_text() == "call ":
            torch.rand(9)

    def setup(self, stage):
        self.train_set, self.holdout_set = random_split(torch.arange(40.0)[:, None], [20, 20])
        if stage == "fit":
            self.train_indices = set(self.train_set.indices)

    def train_dataloader(self):
        return DataLoader(self.train_set, 5)

    def val_dataloader(self):
        return DataLoader(self.holdout_set, 20)

    test_dataloader = val_dataloader


class EdgeCaseModule(pl.LightningModule):
    """Has a lazy layer, extra state, and arguments whose names clash with built-in settings."""

    def __init__(self, metric_names=("val_rmse",), output="linear", options=None, limit=1, lr=1e-3):
        super().__init__()
        self.layer = nn.LazyLinear(1)
        self.metric_names, self.output, self.options = metric_names, output, options
        self.limit, self.lr = limit, lr
        self.trained_values = []

    def training_step(self, batch, batch_idx):
        if self.limit < 0:
            sys.exit("bad batch")
        inputs = batch[0] if isinstance(batch, tuple) else batch
        self.trained_values += inputs.flatten(1)[:, 0].tolist()
        self.log("train_loss", loss := self.layer(inputs.flatten(1)).square().mean())
        return loss

    def validation_step(self, batch, batch_idx):
        self.log_dict(dict.fromkeys(self.metric_names, -float(self.current_epoch)), batch_size=1)
        (Path(self.trainer.log_dir) / "log_dir.txt").write_text(self.logger.log_dir)

    def test_step(self, batch, batch_idx):
        if datamodule := self.trainer.datamodule:
            trained_values = set(self.trained_values)
            self.log("leaked_count", float(len(set(batch[:, 0].tolist()) & trained_values)))
            self.log("is_same_split", float(datamodule.train_indices == trained_values))

    def get_extra_state(self):
        return {"trained_values": self.trained_values}

    def set_extra_state(self, state):
        self.trained_values = state["trained_values"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)
