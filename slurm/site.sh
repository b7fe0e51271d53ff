# The settings of your site, which every script here reads. Add any `module load` lines at the top.
# The partition and account go on sbatch's command line, or in SBATCH_PARTITION and SBATCH_ACCOUNT.

# The environment in which gnopt is installed.
GNOPT_VENV=${GNOPT_VENV:-$PWD/.venv}

# pmi2 suits MPICH, which includes gnopt's mpich extra. Open MPI needs pmix.
GNOPT_MPI=${GNOPT_MPI:-pmi2}

# How often a training job may go back into the queue.
GNOPT_MAX_RESTARTS=${GNOPT_MAX_RESTARTS:-20}

# What starts the ranks. -K1 ends all of them if one is killed.
GNOPT_LAUNCH=(srun -K1 --mpi="$GNOPT_MPI" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")

GNOPT=("$GNOPT_VENV/bin/python" -m gnopt)
