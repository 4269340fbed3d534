# ResNet-50, from timm
defaults: [timm, _self_]

name: resnet50
