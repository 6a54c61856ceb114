# Every setting, with its default. The groups below refine them, in this order; docs/config.md explains them.
defaults:
  - _self_
  - augment: light
  - optimizer: adam
  - schedule: cosine
  - logger: wandb
  - data: sample
  - model: lenet5
  - strategy: full
  - experiment: null
  - override hydra/launcher: local
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
resume: null  # the folder of a run to continue
mark: null  # the test accuracy that a milestone must pass
report: true

data:
  root: ${oc.env:CLASSLAB_DATA,data}
  path: null  # for data=folder and data=csv
  batch_size: 64  # over all processes
  image_size: null  # null: the images' own size, kept between model.min_size and model.max_size
  interpolation: bilinear  # or bicubic
  eval_crop: 1.0  # the central share of each side that evaluation sees
  normalize: auto  # auto: as the pretrained weights expect, else data. data: from the training images. half: ±0.5
  val_fraction: null  # null: the data's own validation split, else a tenth
  val_from: train  # or test
  limit: null  # use a stratified subset of the training images
  test_limit: null
  balance: false  # weigh the loss so that every class counts the same
  tta: false  # test-time augmentation: unsure images are also seen shifted and, if training mirrors, mirrored

model:
  pretrained: false
  weights: null  # start from a weights file or an earlier run
  pretrained_lr_scale: 0.1  # for a backbone that starts from trained weights
  min_size: 16
  max_size: 64
  whiten: false  # the first convolution decorrelates the pixels, and never trains

augment:
  hflip: 0.0  # chances
  vflip: 0.0
  greyscale: 0.0
  erase: 0.0
  alternate_flips: false  # mirror each image every other time that it is seen
  shift: 0.0  # the largest shift, as a share of the side
  crop_area: 1.0  # the smallest area that a random resized crop keeps
  brightness: 0.0  # colour jitter: factors are drawn from 1 ± this
  contrast: 0.0
  saturation: 0.0

optimizer:
  weight_decay: 0.0
  decay_biases: false  # biases include the scales of normalisation layers
  bias_lr_scale: 1.0

schedule:
  warmup: 0.0  # the share of each stage in which the rate rises from zero

strategy:
  head_share: 0.0  # the share of the epochs that train the head alone, first
  head_lr_scale: 1.0
  head_augment: true
  full_lr_scale: 1.0
  freeze: []  # backbone layers that never train
  freeze_statistics: false  # BatchNorm keeps the statistics that it came with, while its weights train

trainer:
  epochs: 15  # over all stages
  device: auto
  precision: auto  # fp32, bf16, fp16
  compile: false
  graphs: false  # replay training steps as CUDA graphs
  threads: null
  label_smoothing: 0.0
  start_scale: 1.0  # images start at this share of their side ...
  grow_share: 0.7  # ... and reach all of it after this share of the stage that trains everything
  average: 0.0  # score and keep a running average of the weights, over about this share of a stage
  focus: 1.0  # an epoch takes this share of the training images, and prefers the hard ones
  loss_reduction: mean  # or sum
  keep: accuracy  # keep the weights with the best validation accuracy or loss, or the last
  track_test: false  # plot test accuracy after every epoch; it never chooses the weights
  checkpoint_minutes: 3.0
  dry_run: false  # one batch of every stage, to check a set-up

hydra:
  output_subdir: null
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${label:}_${unique:}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_sweep_${unique:}
    subdir: ${label:}_${job_id:}
