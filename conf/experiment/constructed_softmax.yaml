# @package _global_
# Dense attention that solves Min-IP at one temperature for all bits, with no training
defaults:
  - override /model: softmax
  - override /task: min_ip

rank: ${bits}
bits: 64

model:
  _target_: minrank.models.constructions.ConstructedSoftmax

trainer:
  max_steps: 0

task:
  target_accuracy: 1.0
