# ResNet-34, from timm
defaults: [timm, _self_]

name: resnet34
