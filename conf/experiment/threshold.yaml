# @package _global_
# Every rank from 1 to 8 over five seeds, on the default teacher
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      rank: range(1,9)
      seed: range(5)
