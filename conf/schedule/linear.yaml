_target_: classlab.training.schedules.linear
warmup: 0.05
