# Your LightningModule's data loaders, or the LightningDataModule in data._target_
_target_: null
