# Give the farthest or the nearest of seq_len points on a sphere (Amsel, Yehudai and Bruna)
_target_: minrank.Neighbour
dim: 16  # the dimension of the points
target: farthest  # farthest or nearest
train_size: 10000  # sequences to train on
held_out_size: 1000  # sequences to test on
target_loss: 0.05  # the squared distance that counts as solved
seed: 0  # the data
