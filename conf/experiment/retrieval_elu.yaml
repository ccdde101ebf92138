# @package _global_
# Retrieval with 64 elu features, against its floor
defaults:
  - override /model: kernel
  - override /task: retrieval

rank: 64
model:
  features: elu
trainer:
  early_stop: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      task.num_keys: 80,160,200
      seed: range(3)
