# Give the value of a key that came before (Poli et al.). seq_len=32
_target_: minrank.Recall
kind: plain  # plain, noisy (some pairs are noise) or fuzzy (keys and values of 1 to 3 tokens)
vocab_size: 16  # half are keys, and half values
noise: null  # for noisy: the fraction of the pairs that are noise; null is 0.2
noise_vocab_size: null  # for noisy: further tokens for the noise; null is 16
test_seq_len: null  # the length to test at; null is seq_len
train_size: 8000  # sequences to train on
held_out_size: 500  # sequences to test on
target_accuracy: 0.99  # the accuracy that counts as solved
seed: 0  # the data
