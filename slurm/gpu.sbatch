#!/bin/bash
# One rank a GPU:  sbatch slurm/gpu.sbatch script.py ARGS
# Submit from a shell in which hpcparallel's environment is active. sbatch's options override those below.
#SBATCH --job-name=hpcparallel
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@300

# Every rank sees all its node's GPUs, and t.to("cuda") picks one by the rank's place on the node.
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

# srun takes the site's default --mpi. For another, export SLURM_MPI_TYPE: docs/cluster.md says which.
# --wait ends the others if a rank is killed. --kill-on-bad-exit could turn a status of 75 into 137.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --wait=30 --kill-on-bad-exit=0 python "$@"
