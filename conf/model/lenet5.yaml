_target_: classlab.models.small.LeNet
name: lenet5
widths: [16, 32]
