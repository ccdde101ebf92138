# @package _global_
# A full-rank surrogate on one sequence, from a small and a large start
defaults:
  - override /model: surrogate
  - override /task: fixed_operator
  - override /optimizer: sgd

rank: 32
seq_len: 32
model:
  fixed_values: true
task:
  values: identity
  noise: 0
  train_size: 1
  held_out_size: 100
optimizer:
  lr: 0.2
  schedule: constant
trainer:
  early_stop: false
  max_steps: 3000
  eval_every: 200

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.init_scale: 0.001,0.01,0.3
      task.seed: range(4)
