# @package _global_
# LeNet-5 with sigmoids and average pooling, on Fashion-MNIST.
defaults:
  - override /data: fashion_mnist
  - override /model: lenet5_sigmoid
  - override /augment: none
  - override /optimizer: sgd
  - override /schedule: constant

data: {batch_size: 128, normalize: half, val_fraction: 0}
optimizer: {lr: 0.9, momentum: 0, weight_decay: 0}
trainer: {epochs: 10, track_test: true}
