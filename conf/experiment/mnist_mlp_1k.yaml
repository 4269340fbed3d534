# @package _global_
# An MLP on 1,000 training and 100 test digits, for a fixed number of steps
defaults:
  - override /data: mnist
  - override /model: mlp
  - override /optim: adam

data:
  train_limit: 1000
  test_limit: 100
  val_size: 100
  batch_size: 50
  normalize: unit
model:
  hidden: [400]
  dropout: 0.5
train:
  steps: 1000
