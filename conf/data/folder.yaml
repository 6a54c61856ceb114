# @package _global_
# Your own images, one folder a class: data=folder data.path=photos
defaults:
  - override /augment: crop

data:
  _target_: classlab.data.photos.sources.folder
  name: folder
  batch_size: 16
  test_fraction: null  # null: 0.15 of an unsplit folder
