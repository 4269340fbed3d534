# @package _global_
# A 784-512-512-10 MLP on MNIST, with plain SGD
defaults:
  - override /data: mnist
  - override /model: mlp
  - override /optim: sgd

data:
  batch_size: 128
model:
  hidden: [512, 512]
optim:
  lr: 0.1
train:
  epochs: 12
