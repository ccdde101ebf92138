# @package _global_
# DeltaNet with one and two writes on the permutations of three things, trained at 16 and tested at 64
defaults:
  - override /model: deltanet
  - override /task: group

rank: 8
model:
  heads: 4
  value_size: 8
  negative_eigenvalues: true
task:
  group: S3
  test_seq_len: 64
trainer:
  validation: 0.025

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.writes: 1,2
      seed: range(3)
