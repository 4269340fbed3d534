# A short, wide residual network for small images
_target_: orchestrator.models.residual.Residual
output: softmax
channels: [64, 128, 256, 384]
activation: gelu
