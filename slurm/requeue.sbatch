#!/bin/bash
# A Pipeline that outlasts the time limit:  sbatch slurm/requeue.sbatch script.py ARGS
# Submit from a shell in which hpcparallel's environment is active. sbatch's options override those below.
#SBATCH --job-name=hpcparallel
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# The signal must come early enough for one step and one checkpoint.
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

# srun takes the site's default --mpi. For another, export SLURM_MPI_TYPE: docs/cluster.md says which.
# --wait ends the others if a rank is killed. --kill-on-bad-exit could turn a status of 75 into 137.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --wait=30 --kill-on-bad-exit=0 python "$@"
status=$?

# 75 means "stopped, with a checkpoint". After any other failure, running again would only fail again.
if [ $status -eq 75 ]; then
    echo "Requeueing job $SLURM_JOB_ID after run $((${SLURM_RESTART_COUNT:-0} + 1))."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
