# Weights & Biases: online if you are logged in, else offline under `out`
_target_: minrank.WandbLogger
project: null  # null takes WANDB_PROJECT, else "minrank"
entity: null  # your team or user
tags: []
timeout: 20.0  # seconds without progress before an upload is given up and kept offline
