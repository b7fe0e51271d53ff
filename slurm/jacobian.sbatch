#!/bin/bash
# Write an experiment's Jacobian. Its output folder must be on a file system that all nodes share.
# Just before the time is up, Slurm sends SIGUSR1, and the job goes back into the queue. Then only the missing
# blocks are written, as they are if you submit it again after a failure, with any number of tasks.
# From the project's root:  sbatch slurm/jacobian.sbatch EXPERIMENT.toml [--set KEY=VALUE ...]
#SBATCH --job-name=gnopt-jacobian
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --time=00:30:00
#SBATCH --signal=B:USR1@10
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
source slurm/site.sh
source slurm/requeue.sh

# The ranks need no warning, since a store can be cut off at any moment.
trap requeue USR1

# The shell hears a signal only while the ranks run in the background.
"${GNOPT_LAUNCH[@]}" "${GNOPT[@]}" jacobian "$@" &
wait_through_signals $!
