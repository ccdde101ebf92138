# @package _global_
# From the surrogate to a transformer block, at full rank, on a fixed operator
defaults:
  - override /model: surrogate
  - override /task: fixed_operator

rank: 16
trainer:
  early_stop: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: surrogate,linear_qk,softmax,block
      seed: range(3)
