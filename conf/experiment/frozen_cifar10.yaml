# @package _global_
# Past 90% on CIFAR-10 with a backbone that is never trained: a linear head on DINOv2's features.
defaults:
  - override /data: cifar10
  - override /model: dinov2_small
  - override /strategy: frozen

mark: 0.90
data: {batch_size: 128, image_size: 112, interpolation: bicubic, limit: 2500, val_fraction: 0.1}
optimizer: {lr: 0.001}
trainer: {epochs: 20}
