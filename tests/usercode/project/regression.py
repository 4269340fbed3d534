"""A user's project on the `lightning` package. It does not import orchestrator."""

from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Line(lightning.LightningDataModule):
    def __init__(self, batch_size=16, validate=True):
        super().__init__()
        self.batch_size, self.validate = batch_size, validate

    def setup(self, stage):
        inputs = torch.randn(240, 3, generator=torch.Generator().manual_seed(0))
        self.tensors = inputs, inputs @ torch.tensor([[1.0], [-2.0], [3.0]])

    def build_loader(self, start, end, **options):
        dataset = TensorDataset(*(tensor[start:end] for tensor in self.tensors))
        return DataLoader(dataset, self.batch_size, **options)

    def train_dataloader(self):
        return self.build_loader(0, 160, shuffle=True)

    def val_dataloader(self):
        return self.build_loader(160, 200) if self.validate else []

    def test_dataloader(self):
        return self.build_loader(200, 240)


class Regression(lightning.LightningModule):
    def __init__(self, net, optimizer):
        super().__init__()
        self.save_hyperparameters(ignore=["net"])
        self.net = net

    def forward(self, inputs):
        return self.net(inputs)

    def compute_loss(self, batch):
        return torch.nn.functional.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        self.log("train/loss", loss := self.compute_loss(batch), on_epoch=True, on_step=False)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log_dict(
            {"val/loss": self.compute_loss(batch), "val/fit (%)": -self.compute_loss(batch)}
        )

    def test_step(self, batch, batch_idx):
        self.log("mse", self.compute_loss(batch))

    def on_train_epoch_end(self):
        self.log("size", self.net.weight.norm())
        self.logger.experiment.add_histogram("weights", self.net.weight)

    def configure_optimizers(self):
        return self.hparams.optimizer(self.parameters())


class StepCountWriter(lightning.Callback):
    def __init__(self, file):
        self.file = Path(file)

    def on_train_end(self, trainer, module):
        self.file.write_text(str(trainer.global_step))
