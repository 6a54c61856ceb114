_target_: tiny_models.TinyNet
name: tiny
pretrained: true
batch_norm: true
dropout: 0.2
