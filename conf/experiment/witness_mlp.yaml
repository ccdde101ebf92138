# @package _global_
# Does a nonlinear readout get under the witness's bound?
defaults:
  - override /model: kernel
  - override /task: witness

model:
  readout: mlp

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      rank: 1
      seed: range(3)
