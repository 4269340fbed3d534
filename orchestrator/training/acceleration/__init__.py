"""Reduces the cost per step of a user's LightningModule, with bit-identical results."""
