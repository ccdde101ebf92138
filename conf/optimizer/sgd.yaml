_target_: torch.optim.SGD
lr: 0.05
schedule: cosine  # cosine or constant
momentum: 0.9
weight_decay: 0.0
