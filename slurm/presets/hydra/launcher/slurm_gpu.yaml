# One GPU for each array task. Copy, then set your partition and account
defaults:
  - slurm

partition: gpu
account: null
gpus_per_node: 1
cpus_per_task: 2
mem_gb: 16
timeout_min: 240
runs_per_task: 256
setup: []  # such as ["module load cuda"]
