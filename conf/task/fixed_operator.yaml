# Y = A X V + noise, for one fixed seq_len x seq_len matrix A of known rank
_target_: minrank.FixedOperator
operator: psd  # psd (positive semidefinite) or generic
true_rank: 4  # the rank of A
spectrum: linear  # its singular values, from 2 down: linear, flat or decay
dim: 16  # the width of a token
noise: 0.1  # standard deviation of the noise on the targets
values: gaussian  # V: gaussian or identity
train_size: 1000  # sequences to train on
held_out_size: 1000  # sequences to test on
tolerance: 1.0e-3  # the relative excess risk that counts as solved
seed: 0  # the teacher and the data
