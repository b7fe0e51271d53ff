# The settings of your site, which every script here reads. Add any `module load` lines at the top.
# The partition and account go on sbatch's command line, or in SBATCH_PARTITION and SBATCH_ACCOUNT.

# The environment in which gnopt is installed.
GNOPT_VENV=${GNOPT_VENV:-$PWD/.venv}

# pmi2 suits MPICH, which includes gnopt's mpich extra. Open MPI needs pmix.
GNOPT_MPI=${GNOPT_MPI:-pmi2}

# How often a job may go back into the queue.
GNOPT_MAX_RESTARTS=${GNOPT_MAX_RESTARTS:-20}

# What starts the ranks. -K1 ends all of them if one is killed.
GNOPT_LAUNCH=(srun -K1 --mpi="$GNOPT_MPI" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")

GNOPT=("$GNOPT_VENV/bin/python" -m gnopt)

# MPICH 5.0 names its files in /dev/shm after the job and the step, and reuses those that killed ranks have left,
# which can hang it. A requeued job counts its steps from 0 again, so use up the numbers of its earlier runs.
if [[ $GNOPT_MPI == pmi2 ]]; then
    for ((step = 0; step < ${SLURM_RESTART_COUNT:-0}; step++)); do
        srun --mpi=none --nodes=1 --ntasks=1 true || true
    done
fi
