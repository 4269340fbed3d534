# @package _global_
# ResNet-50 on ImageNet, with mixup, cutmix and a cosine schedule: set data.path
defaults:
  - override /data: imagenet
  - override /model: resnet50
  - override /optim: nesterov

data:
  batch_size: 256
  augment: {crop: 0.08, flip: true, mixup: 0.2, cutmix: 1.0}
optim:
  lr: 0.125
  weight_decay: 5.0e-5
  decay_biases: false
  schedule: cosine
  warmup: 0.05
train:
  epochs: 100
  label_smoothing: 0.1
  top5: true
