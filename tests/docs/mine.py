"""The Lightning project that the manual calls mine.py. The test appends the manual's Net."""

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader


class Houses(pl.LightningDataModule):
    def __init__(self, batch_size=16):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(torch.linspace(0, 1, 64)[:, None], self.batch_size)

    def val_dataloader(self):
        return self.train_dataloader()


class Regression(pl.LightningModule):
    def __init__(self, lr=0.1):
        super().__init__()
        self.lr, self.line = lr, torch.nn.Linear(1, 1)

    def training_step(self, sizes, index):
        return (self.line(sizes) - 3 * sizes).square().mean()

    def validation_step(self, sizes, index):
        self.log("val/rmse", self.training_step(sizes, index).sqrt())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)
