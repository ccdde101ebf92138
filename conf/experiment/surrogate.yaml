# @package _global_
# The surrogate against its tail floor
defaults:
  - override /model: surrogate
  - override /task: fixed_operator

seq_len: 16
trainer:
  early_stop: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      rank: 1,2,3,4,8,16
      seed: range(4)
