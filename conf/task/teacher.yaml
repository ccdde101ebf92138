# Imitate a random attention head of known rank
_target_: minrank.Teacher
mixer: softmax  # the teacher's family: softmax or linear_qk
true_rank: 4  # the rank of its kernel; a list such as [2,3,6] gives one head of each rank
heads: null  # Y is the sum over this many heads; null is one
value_size: null  # the rank of each head's V; null is dim
dim: 16  # the width of a token
noise: 0.1  # standard deviation of the noise on the targets
spectrum: flat  # the kernel's singular values: flat, decay (from 1 to 0.1) or linear
kernel_norm: 1.5  # the kernel's Frobenius norm
values: gaussian  # V: gaussian or identity
causal: false  # the teacher sees no later positions
train_size: 1000  # sequences to train on
held_out_size: 500  # sequences to test on
tolerance: 1.0e-3  # the relative excess risk that counts as solved
seed: 0  # the teacher and the data
