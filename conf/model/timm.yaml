# Any timm model: set model.name, or write model=NAME
_target_: orchestrator.models.named.Named
output: softmax
name: resnet18
pretrained: null  # null is true if the name has a weights tag, such as resnet18.a1_in1k
freeze: false
dropout: null  # null keeps the model's default
