# @package _global_
# Quantised sketches on both sides of the transcript's accuracy ceiling
defaults:
  - override /model: sketch
  - override /task: transcript

rank: 1

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      bits: 9,21
      model.channel_bits: 1,2,3,4
      seed: range(3)
