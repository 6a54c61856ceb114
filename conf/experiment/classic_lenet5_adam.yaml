# @package _global_
# The original LeNet-5 widths, for three epochs with Adam.
defaults:
  - override /data: cifar10
  - override /model: lenet5_classic
  - override /augment: none
  - override /optimizer: adam
  - override /schedule: constant

data: {batch_size: 512, normalize: half, val_fraction: 0}
optimizer: {lr: 0.001}
trainer: {epochs: 3}
