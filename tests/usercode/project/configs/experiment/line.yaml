# @package _global_
data:
  _target_: regression.Line
  batch_size: 16
model:
  _target_: regression.Regression
  net: {_target_: torch.nn.Linear, in_features: 3, out_features: 1}
  optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.05}
train:
  epochs: 6
