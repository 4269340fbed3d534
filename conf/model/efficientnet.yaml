# EfficientNet-B0, from timm
defaults: [timm, _self_]

name: efficientnet_b0
