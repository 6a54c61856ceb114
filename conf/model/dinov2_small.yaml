defaults: [timm, _self_]

name: vit_small_patch14_dinov2.lvd142m
min_size: 112  # patches are 14 px wide
pretrained_lr_scale: 0.01
