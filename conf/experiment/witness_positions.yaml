# @package _global_
# Position-dependent maps under the witness's proven bound
defaults:
  - override /model: kernel
  - override /task: witness

model:
  positions: one_hot

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.features: learned,cosformer
      rank: 8,18
      seed: range(2)
