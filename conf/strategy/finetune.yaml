# @package _global_
# Train the head, on cached features, and then everything.
strategy:
  head_share: 0.6
  head_augment: false
  full_lr_scale: 0.3
trainer:
  epochs: 6
