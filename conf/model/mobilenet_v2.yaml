# MobileNet V2, from timm
defaults: [timm, _self_]

name: mobilenetv2_100
