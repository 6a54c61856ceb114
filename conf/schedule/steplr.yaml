_target_: classlab.training.schedules.steplr
step_size: null  # epochs between drops; null: one drop, after two thirds of the stage
gamma: 0.1
