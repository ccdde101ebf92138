# Predict the next byte of a text; the loss is in nats per byte. Goes with model=lm
_target_: minrank.Text
path: null  # your text file: plain text or JSON Lines
encoding: null  # such as cp1251; null detects it
text_field: null  # the field of JSON Lines that holds the text; null takes `text`
corpus: null  # or a built-in one: python_docs, python_source, markov_2, markov_4 or markov_8
target_loss: null  # the held-out loss that counts as solved
tolerance: 0.02  # with no target: the nats by which a rank may trail the best
held_out: 0.1  # the fraction of the text to test on, up to 16 kB
seed: 0  # the split, and the generated text
