# @package _global_
# 94% on CIFAR-10 from random weights. Most ideas are airbench's (Keller Jordan, 2024); the sizes suit a CPU.
defaults:
  - override /data: cifar10
  - override /model: speednet
  - override /optimizer: muon
  - override /schedule: linear

mark: 0.94
data: {batch_size: 400, interpolation: bicubic, val_fraction: 0, tta: true}
model: {widths: [64, 320, 512], scale: 0.02, softness: 0.67}
augment: {hflip: 0.5, alternate_flips: true, shift: 0.0625, brightness: 0.14, contrast: 0.14}
optimizer:
  lr: 0.14
  momentum: 0.7
  iterations: 3
  weight_decay: 0
  relative: true
  equal_rows: true
  smoothing: 0.12
  bias_lr_scale: 0.12
schedule: {warmup: 0}
trainer: {epochs: 10, focus: 0.5, label_smoothing: 0.2, start_scale: 0.75, grow_share: 0.6, average: 0.04}
