# @package _global_
# A whitened CNN on CIFAR-10, with Muon, large batches and eight epochs; intended for a GPU
defaults:
  - override /data: cifar10
  - override /model: whitened
  - override /optim: muon

data:
  val_size: 1000
  batch_size: 1000
  augment: {shift: 2, flip: true}
optim:
  lr: 0.035
  momentum: 0.6
  beta2: 0.95
  weight_decay: 0.6
  decay_biases: false
  schedule: linear
train:
  epochs: 8
  label_smoothing: 0.2
