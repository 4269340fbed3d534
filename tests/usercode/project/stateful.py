"""A project with every kind of state that a resume must restore and DDP must keep consistent.

The checkpoints in tests/formats store the attribute and metric names of `Module`.
"""

import random

import lightning
import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset


class NoisyDataset(Dataset):
    def __init__(self, size, noise):
        self.rows = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.noise = noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = self.noise and self.noise * (random.random() + np.random.rand() + torch.rand(4))
        return self.rows[index] + noise, int(self.rows[index].sum() > 0)


class Data(lightning.LightningDataModule):
    def __init__(self, batch_size=6, noise=0.0, workers=0, loader_generator=False, tensors=False):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        options = self.hparams
        generator = torch.Generator().manual_seed(5) if options.loader_generator else None
        dataset = NoisyDataset(23, options.noise)
        if options.tensors:
            dataset = TensorDataset(dataset.rows, (dataset.rows.sum(1) > 0).long())
        return DataLoader(
            dataset, options.batch_size, True, num_workers=options.workers, generator=generator
        )

    def val_dataloader(self):
        dataset, trainer = NoisyDataset(13, 0), self.trainer
        return DataLoader(
            dataset,
            5,
            sampler=DistributedSampler(dataset, trainer.world_size, trainer.global_rank, False),
        )


class Module(lightning.LightningModule):
    def __init__(self, dropout=0.0, fails_on_rank=None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.ReLU(), nn.Linear(8, 2))
        self.unused = nn.Linear(1, 1)
        self.train_acc = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.seen, self.best = torchmetrics.SumMetric(), torchmetrics.MinMetric()
        self.fails_on_rank = fails_on_rank
        self.net[3].bias.requires_grad_(False)
        self.count, self.losses = 0, []

    def on_train_start(self):
        self.best.reset()

    def on_train_epoch_start(self):
        self.warmth = 1 + self.current_epoch / 10
        self.net[0].weight.data *= 0.99
        if self.current_epoch == 1:
            self.net[0].bias.requires_grad_(False)
            self.net[3].bias.requires_grad_(True)
        self.log("warmth", self.warmth)

    def training_step(self, batch, batch_idx):
        if self.global_rank == self.fails_on_rank and self.current_epoch == 1:
            raise ValueError("injected failure")
        logits = self.net(batch[0]) * (self.warmth + self.count / 100)
        self.count += 1
        self.train_acc(logits, batch[1])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        self.log("train_acc", self.train_acc, on_step=False, on_epoch=True)
        self.log("index", float(batch_idx))
        self.losses.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.log("batches", float(len(torch.stack(self.losses))))
        self.losses.clear()

    def validation_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.seen(len(batch[1]))
        self.best(loss)
        self.log("val_loss", loss)
        self.log("seen", self.seen)
        self.log("counted", float(len(batch[1])), reduce_fx="sum", sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("best_ever", self.best.compute())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]


class ManualOptimization(Module):
    """Uses manual optimization, and accumulates gradients over three batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)
