# @package _global_
# The headline sweep with linear attention as student and teacher
defaults:
  - override /model: linear_qk

task:
  mixer: linear_qk

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      rank: 1,2,4,8
