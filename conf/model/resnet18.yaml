defaults: [timm, _self_]

name: resnet18.tv_in1k  # torchvision's ImageNet weights
