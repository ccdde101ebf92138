# (X W_Q) (X W_K)^T X V / seq_len
defaults:
  - softmax

_target_: minrank.LinearAttention
