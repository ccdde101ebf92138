# @package _global_
# Do two heads get under the witness's bound?
defaults:
  - override /model: kernel
  - override /task: witness

model:
  heads: 2

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      rank: 6,9
      seed: range(3)
