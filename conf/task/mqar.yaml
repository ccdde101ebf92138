# Multi-query associative recall (Arora et al.)
_target_: minrank.Mqar
vocab_size: 32
pairs: 4  # key-value pairs in a sequence
test_seq_len: null  # the length to test at; null is seq_len
train_size: 8000  # sequences to train on
held_out_size: 500  # sequences to test on
target_accuracy: 0.99  # the accuracy that counts as solved
seed: 0  # the data
