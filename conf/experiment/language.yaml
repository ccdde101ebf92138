# @package _global_
# What rank does a small language model need for Python's documentation strings?
defaults:
  - override /model: lm
  - override /task: text

task:
  corpus: python_docs

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      rank: 1,4,16,64
