# @package _global_
# Each student on a teacher of its own family
defaults:
  - override /model: softmax
  - override /task: teacher

task:
  mixer: ${hydra:runtime.choices.model}
trainer:
  early_stop: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: linear_qk,softmax
      rank: 1,2,3,4,8,16
      seed: range(4)
