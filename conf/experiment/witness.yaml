# @package _global_
# Trained kernel heads on both sides of the witness's proven bound
defaults:
  - override /model: kernel
  - override /task: witness

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      rank: 2,7,15,18,24,32
      seed: range(5)
