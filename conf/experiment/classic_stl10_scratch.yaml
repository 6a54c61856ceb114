# @package _global_
# ResNet-18 on STL-10, from random weights.
defaults: [classic_stl10_pretrained, _self_]

model: {pretrained: false}
