#!/usr/bin/env bash
# One job that runs a whole sweep, stacked over its cores or GPUs. With minrank's environment active:
#
#   sbatch slurm/sweep.sbatch model=softmax task=teacher rank=1,2,4,8 'seed=range(8)'
#
# Near its time limit the job saves and requeues itself, and goes on from the checkpoints.
#SBATCH --job-name=minrank
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@60
#SBATCH --open-mode=append
set -u

# Set-up goes here, such as: module load cuda; source ~/minrank/.venv/bin/activate

# The job id survives a requeue, so the same `out` resumes. A later out=... overrides it.
minrank train -m "out=outputs/slurm-$SLURM_JOB_ID" "$@" &
sweep=$!
trap 'kill "$sweep"; wait "$sweep" && exit; scontrol requeue "$SLURM_JOB_ID"' USR1
wait "$sweep"
