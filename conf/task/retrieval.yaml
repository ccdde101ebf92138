# Give the value that was paired with a key (Schlag, Irie and Schmidhuber)
_target_: minrank.Retrieval
num_keys: 80  # S, which is also the sequence length
target_loss: 0.01  # half the squared error that counts as solved
seed: 0  # the pairings
