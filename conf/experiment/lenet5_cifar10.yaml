# @package _global_
# LeNet-5 past 65% on CIFAR-10, in one epoch.
defaults:
  - override /data: cifar10
  - override /model: lenet5
  - override /augment: none
  - override /optimizer: muon
  - override /schedule: linear

mark: 0.65
data: {batch_size: 256, val_fraction: 0.04}
optimizer: {lr: 0.14, momentum: 0.8, iterations: 3, weight_decay: 0, relative: true, bias_lr_scale: 0.1}
schedule: {warmup: 0}
trainer: {epochs: 1}
