# @package _global_
defaults:
  - override /augment: shift  # a mirrored digit is another symbol

data:
  _target_: classlab.data.sources.public
  name: mnist
  repo: ylecun/mnist
  torchvision: MNIST
