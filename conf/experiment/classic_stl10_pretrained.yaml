# @package _global_
# ResNet-18 on STL-10, from ImageNet weights.
defaults:
  - override /data: stl10
  - override /model: resnet18
  - override /augment: flip
  - override /optimizer: adam
  - override /schedule: cosine

data: {batch_size: 32, image_size: 96, normalize: data, val_fraction: 0.2, val_from: test}
model: {pretrained_lr_scale: 1}
augment: {vflip: 0.5}
optimizer: {lr: 0.0001}
schedule: {warmup: 0, period: 5, floor: 0.01, per_epoch: true}
trainer: {epochs: 3, loss_reduction: sum, keep: loss}
