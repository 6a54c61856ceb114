_target_: classlab.models.small.LeNet
name: lenet5_sigmoid
widths: [6, 16]
padding: 2
sigmoid: true
