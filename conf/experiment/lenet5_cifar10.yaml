# @package _global_
# LeNet-5 past 65% on CIFAR-10, in one epoch.
defaults:
  - override /data: cifar10
  - override /model: lenet5
  - override /augment: none
  - override /optimizer: muon
  - override /schedule: linear

mark: 0.65
data: {batch_size: 128, val_fraction: 0.04}
optimizer: {lr: 0.014, momentum: 0.7, weight_decay: 0}
trainer: {epochs: 1}
