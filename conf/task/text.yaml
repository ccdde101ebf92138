# Predict the next token of a text; the loss is in nats per token. Goes with model=lm or transformers
_target_: minrank.Text
path: null  # a file, folder or pattern of plain text, JSON Lines, Parquet or nanoGPT's .bin
test_path: null  # the text to test on; null holds out blocks of task.path
tokenizer: null  # bytes, bpe (trained on the training part), or a folder or hub name; null is bytes
vocab_size: null  # of a bpe, where null is 1024; or of .bin files that come with no tokenizer
encoding: null  # such as cp1251; null detects it
text_field: null  # the field of JSON Lines that holds the text; null takes `text`
text_column: null  # the same, under the name that tables have for it
corpus: null  # or a built-in one: python_docs, python_source, markov_2, markov_4 or markov_8
target_loss: null  # the held-out loss that counts as solved
tolerance: 0.02  # with no target: the nats by which a rank may trail the best
held_out: 0.1  # the largest fraction of the text to test on
test_characters: null  # the most characters to test on; null is what the tolerance needs
seed: 0  # the split, and the generated text
