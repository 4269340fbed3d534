# Convolutions and max pooling, then fully connected layers
defaults: [mlp, _self_]

_target_: orchestrator.models.cnn.CNN
channels: [32, 64]
kernel: 3
padding: same
pool_every: 1
batch_norm: true
hidden: [128]
