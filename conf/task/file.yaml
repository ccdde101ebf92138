# Regression on your own arrays X and Y, each sequences x length x width
_target_: minrank.FileTask
path: ???  # a .npz, .safetensors or .pt file
target_loss: null  # the held-out mean squared error that counts as solved, in Y's units
tolerance: 1.0e-3  # with no target: the share of Y's variance by which a rank may trail the best
held_out: 0.2  # the share of sequences to judge on, unless the file has X_val and Y_val
causal: false  # Y depends on no later positions
seed: 0  # the split
