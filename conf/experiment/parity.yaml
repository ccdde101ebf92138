# @package _global_
# DeltaNet with and without negative eigenvalues, trained at length 16 and tested at 64
defaults:
  - override /model: deltanet
  - override /task: parity

task:
  test_seq_len: 64
trainer:
  validation: 0.025

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.negative_eigenvalues: false,true
      seed: range(5)
