# @package _global_
# Retrieval with 128 dpfp features, against its floor
defaults:
  - override /model: kernel
  - override /task: retrieval

rank: 128
model:
  features: dpfp
trainer:
  early_stop: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      task.num_keys: 80,160,200
      seed: range(3)
