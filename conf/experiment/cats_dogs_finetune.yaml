# @package _global_
# A pretrained ResNet-18, fine-tuned on photos of cats and dogs: set data.path
defaults:
  - override /data: image_folder
  - override /model: resnet18
  - override /optim: adamw

data:
  image_size: 128
  augment: {flip: true}
model:
  pretrained: true
optim:
  lr: 0.001
  schedule: one_cycle
train:
  epochs: 2
