# Many runs in one Lightning fit, spread over this machine's cores or GPUs
_target_: minrank.Stacked
workers: null  # stacks that train at once; null is one for each core, or each GPU
stack_size: 64  # the most runs in a stack
