# Softmax attention with the usual scaling
_target_: scaled_attention.ScaledAttention
temperature: 1.0  # divides the scores
