#!/bin/bash
# Train an experiment's network for as many jobs as it takes. Two minutes before the time is up, Slurm sends
# SIGUSR1; gnopt stops at its next checkpoint, and the job goes back into the queue to continue from there.
# Raise the 120 below if an iteration takes longer than that.
# From the project's root:  sbatch slurm/train.sbatch EXPERIMENT.toml [--set KEY=VALUE ...]
#SBATCH --job-name=gnopt-train
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --time=00:30:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
source slurm/site.sh

# The shell hears a signal only while the ranks run in the background. srun passes it on to them.
"${GNOPT_LAUNCH[@]}" "${GNOPT[@]}" train "$@" &
ranks=$!
trap 'kill -USR1 "$ranks" || true' USR1
until status=0; wait "$ranks" || status=$?; ! kill -0 "$ranks" 2>/dev/null; do :; done

# 75 is a stop at a checkpoint. 138 is the signal itself, which came before gnopt was listening.
if ((status == 75 || status == 138)) && ((${SLURM_RESTART_COUNT:-0} < GNOPT_MAX_RESTARTS)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
