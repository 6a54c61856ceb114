# @package _global_
# Any timm model: model=timm model.name=convnext_tiny.fb_in22k
model:
  _target_: classlab.models.pretrained.timm_backbone
  name: mobilenetv3_small_100.lamb_in1k
  pretrained: true
  min_size: 96
  max_size: 224
trainer:
  epochs: 4
