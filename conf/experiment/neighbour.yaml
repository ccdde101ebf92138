# @package _global_
# The farthest of 8 points in 16 dimensions
defaults:
  - override /model: softmax
  - override /task: neighbour

trainer:
  early_stop: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      rank: 1,8,15,16
      seed: range(3)
