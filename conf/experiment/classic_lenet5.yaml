# @package _global_
# The LeNet-5 tutorial on CIFAR-10.
defaults:
  - override /data: cifar10
  - override /model: lenet5
  - override /augment: none
  - override /optimizer: sgd
  - override /schedule: constant

mark: 0.65
data: {batch_size: 64, normalize: half, val_fraction: 0}
optimizer: {lr: 0.001, momentum: 0.9, weight_decay: 0}
trainer: {epochs: 20}
