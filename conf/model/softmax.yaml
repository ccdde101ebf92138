# softmax(X W_Q (X W_K)^T) X V. A null follows from the task
_target_: minrank.SoftmaxAttention
heads: 1  # each has its own queries, keys and values
value_size: null  # the size of a head's values; null is the full width
layers: 1
blocks: null  # true gives each layer residuals, LayerNorm and a feed-forward network
attention: null  # false lets each token attend only to itself
dropout: 0.0  # on the encoded inputs, and on what each layer adds to them
width: null  # embed the inputs in this many dimensions
positions: null  # none, one_hot or learned
readout: null  # none, linear, query (affine, with coefficients from the query) or mlp
conv: null  # the length of a short causal convolution before attention, or 0
fixed_values: false  # true holds V at the identity
causal: null  # true hides later positions
bias: null  # biases on queries, keys, values and output
init_scale: null  # standard deviation of the starting weights; 0.01 for one bare layer
