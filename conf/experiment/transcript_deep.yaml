# @package _global_
# Two heads in each of two layers, under the transcript's accuracy ceiling
defaults:
  - override /model: sketch
  - override /task: transcript

rank: 1
bits: 21

model:
  heads: 2
  layers: 2
  values: 1

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.channel_bits: 1,2
      seed: range(3)
