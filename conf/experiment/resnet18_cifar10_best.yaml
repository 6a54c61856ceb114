# @package _global_
# ResNet-18 past 95% on CIFAR-10: every image, once as it is and once mirrored.
defaults:
  - override /data: cifar10
  - override /model: resnet18
  - override /augment: flip
  - override /optimizer: adam
  - override /schedule: linear

mark: 0.95
data: {batch_size: 64, image_size: 128, interpolation: bicubic, val_fraction: 0, tta: true}
augment: {alternate_flips: true}
optimizer: {lr: 0.004}
schedule: {warmup: 0.1}
strategy:
  freeze: [conv1, bn1, layer1]
trainer: {epochs: 2, label_smoothing: 0.1}
