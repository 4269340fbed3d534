# @package _global_
# Titanic survival prediction from six columns of Kaggle's table: set data.path
defaults:
  - override /data: table
  - override /model: mlp
  - override /optim: adam

data:
  target: Survived
  columns: [Pclass, Sex, Age, SibSp, Parch, Fare]
  val_size: 0.2
  batch_size: 32
model:
  hidden: [25]
  dropout: 0.25
train:
  epochs: 1000
  monitor: val_loss
  patience: 50
