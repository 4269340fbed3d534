# The defaults. Config groups, the experiment and the command line override them, in that order.
defaults:
  - _self_
  - data: digits
  - model: mlp
  - optim: adam
  - callbacks: null
  - experiment: null

name: null  # the run name; null uses the experiment's name, or else the dataset's
seed: 0

data: {}

# The defaults of `data`, unless its _target_ names a LightningDataModule
built_in_data:
  name: null
  kind: auto
  path: null
  val_path: null
  test_path: null
  download: null
  dataset: null
  class_names: null
  target: null
  columns: null
  val_size: 0.1
  test_size: 0.1
  split_seed: 0
  train_limit: null
  test_limit: null
  image_size: null
  channels: null
  resize: stretch
  max_bad_share: 0.05
  normalize: null
  tier: auto
  disk_cache_gb: 20
  jpeg_decoder: auto
  batch_size: 64
  augment:
    flip: false
    rotation: 0
    zoom: 0
    shift: 0
    crop: 0
    cutout: 0
    mixup: 0
    cutmix: 0

optim:
  beta2: null
  eps: null
  weight_decay: 0
  decay_biases: true
  schedule: constant
  warmup: 0
  step_count: 2
  step_factor: 0.1

train:
  epochs: 20
  steps: null
  reports: 10
  monitor: auto
  mode: auto
  top5: false
  patience: null
  stop_at_accuracy: null
  stop_at_loss: null
  stop_at_train_loss: null
  accumulate: 1
  clip_norm: null
  label_smoothing: 0
  class_weights: null

callbacks: {}

compute:
  workers: 1
  device: auto
  precision: auto
  threads: null
  compile: auto
  cuda_graphs: auto
  deterministic: true
  gpu_share: auto
  address: null
  retries: 3
  wait_minutes: null

checkpoint:
  path: null
  every_seconds: 60
  every_epochs: auto
  keep: 2

sweep:
  space: {}
  trials: null
  sampler: auto
  pruner: auto
  grace: null
  reduction: 3
  parallel: null
  max_minutes: null
  stop_at: null
  pack: auto
  top: 3
  seeds: null

tracking:
  uri: null
  experiment: orchestrator
  wait_seconds: 5
  pictures: true
