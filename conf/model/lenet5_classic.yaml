_target_: classlab.models.small.LeNet
name: lenet5_classic
widths: [6, 16]
conv_activation: false
