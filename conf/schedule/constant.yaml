_target_: classlab.training.schedules.constant
