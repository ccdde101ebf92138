# @package _global_
# The searched head of rank 20 on the witness, with no training
defaults:
  - override /model: kernel
  - override /task: witness

rank: 20

model:
  _target_: minrank.models.constructions.ConstructedWitness

trainer:
  max_steps: 0
