# @package _global_
# A kernel head that solves Min-IP with no training: rank 2^bits, or rank 1 at seq_len=2
defaults:
  - override /model: kernel
  - override /task: min_ip

rank: 16
bits: 4

model:
  _target_: minrank.models.constructions.ConstructedKernel

trainer:
  max_steps: 0
