# Your own nn.Module or LightningModule: set model._target_
_target_: null
