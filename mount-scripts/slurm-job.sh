#!/usr/bin/env bash
# A Slurm job whose tasks share one scratch volume on each node. Give your own resources and stores:
#
#   SPILLFS_STORES="/nvme0/spill /nvme1/spill" sbatch --nodes 2 --ntasks-per-node 8 slurm-job.sh python train.py
#
# Buffers are locked in memory, so tasks must not inherit the login node's limit.
#SBATCH --propagate=NONE
set -euo pipefail

read -ra stores <<<"${SPILLFS_STORES:-}"
# The daemon runs on the cores of whichever task starts it, so no task is bound to a few.
srun --cpu-bind=none spillfs run --mountpoint "/tmp/spillfs-job-$SLURM_JOB_ID" "${stores[@]/#/--store=}" \
    --cache "${SPILLFS_CACHE:-auto}" --deepspeed -- "$@"
