# Your own data: arrays X and Y, or a table
_target_: minrank.FileTask
path: ???  # a .npz, .safetensors, .pt, CSV, JSON Lines or Parquet file, a folder of .npy files or of shards, or a pattern
target_loss: null  # the held-out loss that counts as solved: squared error in Y's units, or nats
target_accuracy: null  # or, for labels, the held-out accuracy that does
tolerance: null  # with no target, how far a rank may trail the best: 1e-3 of Y's variance, 0.02 nat, or 0.02 of a linear forecast's error
metric: null  # judge by accuracy, f1 (macro), auroc, mae, or a function's import path, and not by the loss
target_metric: null  # the value of that metric which counts as solved; without one, tolerance is in its units
higher_is_better: null  # for a function; null tries it on right and wrong predictions
held_out: 0.2  # the fraction of sequences to test on, unless the file has X_test or X_val
targets: auto  # vectors or labels; auto takes text and single whole numbers as labels
per_sequence: null  # true if Y has one target for each sequence; null goes by its shape
mask: auto  # the file's mask hides padding, or only marks the scored positions
causal: false  # Y depends on no later positions
seed: 0  # the split
next_token: null  # true predicts the next position's Y, or X if there is no Y, causally
sequence_column: null  # of a table: which sequence a row belongs to; null goes by the columns' names
position_column: null  # the order of a sequence's rows; without one, the file's order
input_columns: null  # a name, a pattern such as pixel*, or a list; null takes the other numeric columns
target_columns: null  # likewise; null takes label, target or y
split_column: null  # says train, validation or test
group_column: null  # sequences that share its value, such as a subject, stay on one side of each split
encoding: null  # of a table of text, such as cp1251; null detects it
inputs: null  # a lone input column holds tokens or vectors; null takes text and whole numbers as tokens
text_column: null  # a column of sentences; null finds it. seq_len is the most tokens that each keeps
tokenizer: null  # for sentences: bytes, bpe, a folder or a hub name; null is a bpe of the training set
vocab_size: null  # the most tokens of a bpe; null is 16384
horizon: null  # forecast this many steps of target_columns from the last seq_len rows
max_gap: null  # in a forecast, how many steps apart two rows of a window may be; null is 1
