# A shallow, wide CNN on whitened patches, which converges on small images in a few epochs
_target_: orchestrator.models.whitened.WhitenedCNN
output: softmax
channels: [64, 256, 256]
activation: gelu
