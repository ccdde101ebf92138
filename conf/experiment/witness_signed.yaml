# @package _global_
# Do signed kernels get under the witness's bound?
defaults:
  - override /model: kernel
  - override /task: witness

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.features: signed,signed_normalised
      rank: 18
      seed: range(3)
