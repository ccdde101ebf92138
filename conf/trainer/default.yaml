max_steps: null  # the budget; null takes the task's (teacher 1000, file 2000)
max_epochs: null  # or the budget in passes over the training data
batch_size: null  # sequences in a step, over all devices; null takes the task's (32)
early_stop: true  # false spends the whole budget
eval_every: null  # steps between measurements on the held-out data; null is 50, or more for large loaders
gradient_clip: null  # the largest gradient norm, or 0 for any; null takes the task's (file 1)
accelerator: auto  # auto, cpu, gpu or mps; auto takes CUDA where there is one
devices: 1  # how many devices of a node share each batch; auto is all GPUs, and [0,2] names them
num_nodes: 1  # nodes that share each batch, with hydra/launcher=slurm
strategy: auto  # auto or ddp; also ddp_spawn and ddp_find_unused_parameters_false
compile: false  # true trains through torch.compile
checkpoint_seconds: 5.0  # time between checkpoints of an unfinished run
validation: null  # the fraction of training data set aside for validation, or 0; null takes the task's (file 0.2)
start_from: null  # the id of a run in the same out, whose model is truncated to this rank and fine-tuned
precision: 32-true  # or 64-true, bf16-mixed, 16-mixed, bf16-true or 16-true; runs are evaluated in float32
accumulate_grad_batches: 1  # batches whose gradients are averaged in one step
callbacks: null  # Lightning callbacks, each with a _target_; trainer/callbacks chooses files of them
