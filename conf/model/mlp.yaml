# Fully connected layers, for tables and small images
_target_: orchestrator.models.mlp.MLP
output: softmax
hidden: [128, 64]
dropout: 0
activation: relu
init: default
