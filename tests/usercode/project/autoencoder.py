"""A user's `pytorch_lightning` module, which accepts any batch of images and labels."""

import pytorch_lightning as pl
import torch
from torch import nn


class Autoencoder(pl.LightningModule):
    def __init__(self, in_features, latent_size=8, lr=0.01):
        super().__init__()
        self.lr = lr
        self.layers = nn.Sequential(
            nn.Linear(in_features, latent_size), nn.Linear(latent_size, in_features)
        )

    def forward(self, images):
        return self.layers(images.flatten(1)).view_as(images)

    def log_loss(self, batch, name):
        self.log(name, loss := nn.functional.mse_loss(self(batch[0]), batch[0]))
        return loss

    def training_step(self, batch, batch_idx):
        return self.log_loss(batch, "train_loss")

    def validation_step(self, batch, batch_idx):
        self.log_loss(batch, "val_loss")

    def test_step(self, batch, batch_idx):
        self.log_loss(batch, "test_loss")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class AutoencoderWithLoaders(Autoencoder):
    """Defines its data loaders, so it needs data=own."""

    def train_dataloader(self):
        return torch.utils.data.DataLoader([(torch.ones(5),)] * 3)

    def val_dataloader(self):
        return torch.utils.data.DataLoader([(torch.ones(5),)])
