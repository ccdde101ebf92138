# @package _global_
# Does the rank needed depend on the sequence length?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      rank: 2,3,4,8
      seq_len: 4,8,16
      seed: range(3)
