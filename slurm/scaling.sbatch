#!/bin/bash
# Strong and weak scaling on 1, 2, 4, ... nodes. From the checkout, with its environment active:
#   sbatch --nodes=16 --ntasks-per-node=32 slurm/scaling.sbatch [--side 1024]
# Each run adds its lines to scaling-JOB.csv. The arguments go to scripts/bench/scaling.py.
#SBATCH --job-name=hpcparallel-scaling
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=16
#SBATCH --exclusive
#SBATCH --time=00:30:00
set -eu

export OMP_NUM_THREADS=1
for ((nodes = 1; nodes <= SLURM_JOB_NUM_NODES; nodes *= 2)); do
    srun --kill-on-bad-exit --nodes=$nodes --ntasks=$((nodes * SLURM_NTASKS_PER_NODE)) \
        python scripts/bench/scaling.py --csv "scaling-$SLURM_JOB_ID.csv" "$@"
done
