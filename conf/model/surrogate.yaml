# A X V, with a learned seq_len x seq_len matrix A of the given rank
_target_: minrank.Surrogate
fixed_values: false  # true holds V at the identity
init_scale: 0.01  # standard deviation of the starting weights
