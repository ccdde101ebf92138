# @package _global_
# Dense attention on the same held-out pools
defaults:
  - override /model: softmax
  - override /task: min_ip

rank: ${bits}

task:
  inputs: pools
  target_accuracy: 0.999

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      bits: 4,8,12
      seed: range(3)
