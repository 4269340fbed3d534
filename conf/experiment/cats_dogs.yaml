# @package _global_
# Two convolutions and one sigmoid output on 64x64 photos of cats and dogs: set data.path
defaults:
  - override /data: image_folder
  - override /model: cnn
  - override /optim: adam

data:
  image_size: 64
  channels: 3
  batch_size: 32
  augment: {rotation: 70, flip: true}  # add data.augment.zoom=0.2 for zoom factors of 0.8 to 1.2
model:
  channels: [32, 32]
  padding: valid
  batch_norm: false
  hidden: [128]
  output: sigmoid
optim:
  lr: 0.001
train:
  epochs: 25
