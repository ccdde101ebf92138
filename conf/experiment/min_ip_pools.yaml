# @package _global_
# The rank that a kernel head needs for 95% of a held-out pool, as tokens widen
defaults:
  - override /model: kernel
  - override /task: min_ip

task:
  inputs: pools

# Stopping at the target would choose each run's end by its test pool.
trainer:
  early_stop: false
  eval_every: 250

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      bits: 4,8,12
      rank: 1,2,4,8,16,32,64
      seed: range(3)
