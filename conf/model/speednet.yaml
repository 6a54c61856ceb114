# @package _global_
model:
  _target_: classlab.models.speednet.SpeedNet
  name: speednet
  widths: [64, 192, 256]
  scale: 0.0625
  softness: null  # of the last pooling; null: a plain maximum
  whiten: true
trainer:
  epochs: 8
