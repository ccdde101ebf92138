# @package _global_
# A sketch that solves the transcript family in 4 bits, with no training
defaults:
  - override /model: sketch
  - override /task: transcript

rank: 1

model:
  _target_: minrank.models.constructions.ConstructedSketch
  channel_bits: 2

trainer:
  max_steps: 0
