# Train everything.
head_share: 0.0
