# @package _global_
# A full-rank softmax student on 5 sequences, from a small and a large start
defaults:
  - override /model: softmax
  - override /task: teacher
  - override /optimizer: sgd

rank: 16
model:
  fixed_values: true
task:
  mixer: softmax
  values: identity
  noise: 0
  train_size: 5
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
