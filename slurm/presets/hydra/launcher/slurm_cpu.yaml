# Many small runs on CPU nodes. Copy, then set your partition and account
defaults:
  - slurm

partition: null
account: null
cpus_per_task: 4
mem_gb: 8
timeout_min: 60
runs_per_task: 256
