# Each token gives its least inner product with a token of its sequence. seq_len=3, bits=8
_target_: minrank.MinIp
inputs: auto  # all, or disjoint pools; auto takes all while seq_len x bits is at most 15
causal: false  # score only the last token, and hide later positions
draws: null  # for pools: sequences to draw, before repeats are dropped; null is 80000, or fewer long ones
held_out: 0.1  # for pools: the fraction to test on
target_accuracy: null  # the fraction of exact sequences that counts as solved; null is all of all inputs, and 0.95 of a pool
seed: 0  # the pools
