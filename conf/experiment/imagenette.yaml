# @package _global_
# ResNet-50 from scratch on ten classes of ImageNet at 128 pixels, with mixup
defaults:
  - override /data: imagenette
  - override /model: resnet50
  - override /optim: adamw

data:
  batch_size: 64
  augment: {crop: 0.35, flip: true, mixup: 0.2}
optim:
  lr: 0.002
  weight_decay: 0.05
  decay_biases: false
  schedule: cosine
  warmup: 0.1
train:
  epochs: 40
  label_smoothing: 0.1
  top5: true
