# @package _global_
# ResNet-18 past 90% on CIFAR-10, from one pass over a fifth of the images. Resolution pays better than more images.
defaults:
  - override /data: cifar10
  - override /model: resnet18
  - override /augment: none
  - override /optimizer: adam
  - override /schedule: linear

mark: 0.90
data: {batch_size: 32, image_size: 128, interpolation: bicubic, limit: 9000, val_fraction: 0}
optimizer: {lr: 0.003}
schedule: {warmup: 0.1}
strategy:
  # The early layers take most of the time, and the last ones hold most of the parameters.
  freeze: [conv1, bn1, layer1, layer2, layer4.0.conv2, layer4.1.conv1, layer4.1.conv2]
trainer: {epochs: 1, label_smoothing: 0.1}
