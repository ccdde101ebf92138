# @package _global_
# The teacher on which the estimators are compared, for `minrank predict`
defaults:
  - override /task: teacher

seq_len: 16
task:
  dim: 32
  train_size: 300
