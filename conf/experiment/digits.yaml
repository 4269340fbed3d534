# @package _global_
# A small MLP on 8x8 digits, which trains in seconds and needs no download
defaults:
  - override /data: digits
  - override /model: mlp
  - override /optim: adam

data:
  val_size: 0.15
  test_size: 0.15
model:
  hidden: [128]
optim:
  lr: 0.003
