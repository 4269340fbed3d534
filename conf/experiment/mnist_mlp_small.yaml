# @package _global_
# A 784-128-64-10 MLP on MNIST, which stops at 97% validation accuracy
defaults:
  - override /data: mnist
  - override /model: mlp
  - override /optim: nesterov

seed: 123
data:
  batch_size: 16
  normalize: unit
model:
  hidden: [128, 64]
  init: xavier
optim:
  lr: 0.01
train:
  epochs: 5
  stop_at_accuracy: 0.97
