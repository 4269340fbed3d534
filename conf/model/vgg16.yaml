# VGG-16, from timm
defaults: [timm, _self_]

name: vgg16
