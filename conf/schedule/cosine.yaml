_target_: classlab.training.schedules.cosine
warmup: 0.05
period: null  # epochs from the peak to the floor, after which the rate climbs again; null: the whole stage
floor: 0.0  # as a share of the base rate
per_epoch: false  # change the rate once an epoch, not at every step
