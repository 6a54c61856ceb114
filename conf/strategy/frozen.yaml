# @package _global_
# Train the head alone. Without augmentation, the backbone sees each image once.
defaults:
  - override /augment: none

strategy:
  head_share: 1.0
trainer:
  epochs: 10
