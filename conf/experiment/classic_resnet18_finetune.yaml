# @package _global_
# ResNet-18 on CIFAR-10 at 224 px: the head for 5 epochs, then everything for 10.
defaults:
  - override /data: cifar10
  - override /model: resnet18
  - override /augment: crop
  - override /optimizer: sgd
  - override /schedule: steplr
  - override /strategy: finetune

mark: 0.90
data: {batch_size: 64, image_size: 224, eval_crop: 0.875, val_fraction: 0}
model: {pretrained_lr_scale: 1}
augment: {crop_area: 0.8}
optimizer: {lr: 0.01, momentum: 0.9, weight_decay: 0.0005, decay_biases: true}
schedule: {step_size: 5, gamma: 0.1}
strategy: {head_share: 0.333, head_lr_scale: 1, head_augment: true, full_lr_scale: 0.01, freeze_statistics: false}
trainer: {epochs: 15}
