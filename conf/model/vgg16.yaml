defaults: [timm, _self_]

name: vgg16.tv_in1k  # torchvision's ImageNet weights
