# @package _global_
# Train the head, on cached features, and then everything.
strategy:
  head_share: 0.6
  head_augment: false
  full_lr_scale: 0.1
  freeze_statistics: true  # new ones would change the features that the head has just learnt
trainer:
  epochs: 6
