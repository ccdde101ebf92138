# @package _global_
# Softmax against elu features of the same size, on associative recall
defaults:
  - override /model: softmax
  - override /task: mqar

rank: 8
seq_len: 32
task:
  vocab_size: 128
  pairs: 8

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: softmax,kernel
      model.features: elu
      seed: range(3)
