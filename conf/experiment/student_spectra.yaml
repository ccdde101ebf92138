# @package _global_
# The ranks that full-rank softmax students end with
defaults:
  - override /model: softmax
  - override /task: teacher

rank: 16
task:
  tolerance: 0.01
trainer:
  early_stop: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      task.true_rank: 2,4,8
      task.noise: 0.1,0.5
      seed: range(3)
