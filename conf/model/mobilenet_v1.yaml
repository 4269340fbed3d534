# MobileNet V1, from timm
defaults: [timm, _self_]

name: mobilenetv1_100
