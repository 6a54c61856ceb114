# @package _global_
# Train the head, on cached features, and then everything.
strategy:
  head_share: 0.5
  head_augment: false
  full_lr_scale: 0.5
trainer:
  epochs: 6
