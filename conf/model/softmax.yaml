# softmax(X W_Q (X W_K)^T) X V
_target_: minrank.SoftmaxAttention
heads: 1  # each has its own queries, keys and full-width values; their outputs add
causal: null  # true hides later positions; null follows the task
bias: null  # biases on queries, keys, values and output; null follows the task
init_scale: 0.01  # standard deviation of the starting weights
