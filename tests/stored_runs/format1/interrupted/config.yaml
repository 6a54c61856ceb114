seed: 0
resume: null
mark: null
report: true
data:
  _target_: classlab.data.sources.sample
  name: sample
  root: /data
  path: null
  batch_size: 64
  image_size: 16
  interpolation: bilinear
  eval_crop: 1.0
  normalize: auto
  val_fraction: null
  val_from: train
  limit: 200
  test_limit: 50
  balance: false
model:
  _target_: classlab.models.small.LeNet
  name: lenet5_classic
  pretrained: false
  weights: null
  pretrained_lr_scale: 0.1
  min_size: 16
  max_size: 64
  widths:
  - 2
  - 2
  conv_activation: false
augment:
  hflip: 0.5
  vflip: 0.0
  greyscale: 0.0
  erase: 0.0
  alternate_flips: false
  shift: 0.04
  crop_area: 1.0
  brightness: 0.0
  contrast: 0.0
  saturation: 0.0
optimizer:
  _target_: torch.optim.SGD
  lr: 0.03
  weight_decay: 0.0005
  decay_biases: false
  bias_lr_scale: 1.0
  momentum: 0.9
  nesterov: false
schedule:
  _target_: classlab.training.schedules.cosine
  warmup: 0.05
  period: null
  floor: 0.0
  per_epoch: false
strategy:
  head_share: 0.0
  head_lr_scale: 1.0
  head_augment: true
  full_lr_scale: 1.0
  freeze: []
trainer:
  epochs: 3
  device: cpu
  precision: fp32
  compile: false
  threads: null
  label_smoothing: 0.0
  loss_reduction: mean
  keep: accuracy
  track_test: false
  checkpoint_minutes: 3.0
  dry_run: false
logger:
  enabled: false
  project: classlab
  entity: null
  group: null
  tags: []
  upload_images: false
