_target_: torch.optim.Adam
lr: 0.002
betas: [0.9, 0.999]
