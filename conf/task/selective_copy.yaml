# Repeat the tokens that lie among blanks, in order (Poli et al.). seq_len=16
_target_: minrank.SelectiveCopy
copies: 3  # tokens to copy
vocab_size: 8  # with the blank and the marker
test_seq_len: null  # the length to test at; null is seq_len
train_size: 8000  # sequences to train on
held_out_size: 500  # sequences to test on
target_accuracy: 0.99  # the accuracy that counts as solved
seed: 0  # the data
