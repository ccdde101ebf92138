# @package _global_
# A kernel head on all inputs of 4 bits, at lengths 2 and 3
defaults:
  - override /model: kernel
  - override /task: min_ip

bits: 4

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seq_len: 2,3
      rank: 1,2,4
      seed: range(3)
