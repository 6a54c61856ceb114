# @package _global_
# A wide two-layer network on CIFAR-10. The tutorial submits it through Slurm: add hydra/launcher=slurm.
defaults:
  - override /data: cifar10
  - override /model: simple_cnn
  - override /augment: flip
  - override /optimizer: sgd
  - override /schedule: constant

data: {batch_size: 10, normalize: half, val_fraction: 0}
augment: {greyscale: 0.1}
optimizer: {lr: 0.001, momentum: 0.9, weight_decay: 0}
trainer: {epochs: 20}
