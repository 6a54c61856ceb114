_target_: classlab.training.muon.Muon
lr: 0.004
momentum: 0.9
iterations: 5
relative: false  # a step is lr times a matrix's norm, which stays fixed; it then needs no weight decay
equal_rows: null  # true: with `relative`, all filters of a layer keep the same norm
smoothing: null  # the share of a filter's step that spreads to each neighbouring tap; null: none
weight_decay: 0.05
