# @package _global_
# The unchanged LeNet-5 past 80% on CIFAR-10.
defaults:
  - override /data: cifar10
  - override /model: lenet5
  - override /optimizer: muon
  - override /schedule: linear

mark: 0.80
data: {batch_size: 256, val_fraction: 0, tta: true}
augment: {hflip: 0.5, alternate_flips: true, shift: 0.04}
optimizer: {lr: 0.04, momentum: 0.85, weight_decay: 0, relative: true, bias_lr_scale: 0.1}
trainer: {epochs: 9, label_smoothing: 0.1}
