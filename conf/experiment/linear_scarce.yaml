# @package _global_
# A full-rank linear student on 3 sequences, too few to determine its kernel
defaults:
  - override /model: linear_qk
  - override /task: teacher
  - override /optimizer: sgd

rank: 16
model:
  fixed_values: true
task:
  mixer: linear_qk
  values: identity
  noise: 0
  train_size: 3
optimizer:
  schedule: constant
trainer:
  early_stop: false
  max_steps: 12000
  eval_every: 500

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.init_scale: 0.001,0.25
      task.seed: range(3)
