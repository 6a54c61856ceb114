# @package _global_
# ResNet-18 on CIFAR-10 at 224 px: the head alone.
defaults:
  - override /data: cifar10
  - override /model: resnet18
  - override /augment: crop
  - override /optimizer: sgd
  - override /schedule: constant
  - override /strategy: frozen

data: {batch_size: 64, image_size: 224, eval_crop: 0.875, val_fraction: 0}
augment: {crop_area: 0.8}
optimizer: {lr: 0.01, momentum: 0.9, weight_decay: 0.0005, decay_biases: true}
trainer: {epochs: 10}
