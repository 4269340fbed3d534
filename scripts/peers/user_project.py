"""A Lightning project as the tutorials write one. It does not import orchestrator."""

import gzip
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

Batch = list[torch.Tensor]


def read_idx(file: Path, header_bytes: int) -> torch.Tensor:
    content = bytearray(gzip.decompress(file.read_bytes()))
    return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header_bytes))


class MnistData(pl.LightningDataModule):
    def __init__(self, directory: str, batch_size: int = 64, num_workers: int = 0) -> None:
        super().__init__()
        self.directory = Path(directory)
        self.loader_options = {
            "batch_size": batch_size,
            "num_workers": num_workers,
            "persistent_workers": num_workers > 0,
            "pin_memory": torch.cuda.is_available(),
        }

    def setup(self, stage: str) -> None:
        images = read_idx(self.directory / "train-images-idx3-ubyte.gz", 16).view(-1, 784)
        labels = read_idx(self.directory / "train-labels-idx1-ubyte.gz", 8).long()
        dataset = TensorDataset(images / 255, labels)
        generator = torch.Generator().manual_seed(0)
        self.train_set, self.val_set = random_split(dataset, [0.9, 0.1], generator)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, shuffle=True, **self.loader_options)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, **self.loader_options)


class Classifier(pl.LightningModule):
    def __init__(self, lr: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))

    def compute_loss(self, batch: Batch, split: str) -> torch.Tensor:
        inputs, labels = batch
        logits = self.network(inputs)
        loss = nn.functional.cross_entropy(logits, labels)
        self.log(f"{split}_loss", loss)
        self.log(f"{split}_acc", (logits.argmax(1) == labels).float().mean())
        return loss

    def training_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        return self.compute_loss(batch, "train")

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.compute_loss(batch, "val")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams.lr)
