# @package _global_
# Attention that is told the positions, on a fixed operator
defaults:
  - override /model: linear_qk
  - override /task: fixed_operator

model:
  positions: one_hot
trainer:
  early_stop: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: linear_qk,softmax
      rank: 1,2,3,4,8
      seed: range(3)
