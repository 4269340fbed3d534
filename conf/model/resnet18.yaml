# ResNet-18, from timm
defaults: [timm, _self_]

name: resnet18
