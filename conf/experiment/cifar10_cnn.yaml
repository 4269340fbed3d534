# @package _global_
# Four convolutions on CIFAR-10, with random crops and flips
defaults:
  - override /data: cifar10
  - override /model: cnn
  - override /optim: adamw

data:
  batch_size: 128
  augment: {shift: 4, flip: true}
model:
  channels: [32, 32, 64, 64]
  pool_every: 2
  hidden: [256]
  dropout: 0.1
optim:
  lr: 0.003
  weight_decay: 0.05
  schedule: one_cycle
train:
  epochs: 10
