_target_: classlab.models.small.SimpleCNN
name: simple_cnn
