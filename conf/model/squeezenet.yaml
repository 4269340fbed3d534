# SqueezeNet 1.1, from torchvision
defaults: [timm, _self_]

name: squeezenet1_1
