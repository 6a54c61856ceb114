_target_: classlab.training.muon.Muon
lr: 0.004
momentum: 0.9
iterations: 5
weight_decay: 0.05
