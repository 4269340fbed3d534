# @package _global_
# Four convolutions on MNIST, with small random rotations, zooms and shifts
defaults:
  - override /data: mnist
  - override /model: cnn
  - override /optim: adamw

data:
  batch_size: 128
  augment: {rotation: 10, zoom: 0.1, shift: 2}
model:
  channels: [32, 32, 64, 64]
  pool_every: 2
  hidden: [128]
  dropout: 0.25
optim:
  lr: 0.003
  schedule: one_cycle
train:
  epochs: 6
  label_smoothing: 0.05
