# Softmax attention with residuals, LayerNorm and a feed-forward layer
defaults:
  - softmax

_target_: minrank.Block
