#!/bin/bash
# Train an experiment's network for as many jobs as it takes. Two minutes before the time is up, Slurm sends
# SIGUSR1; gnopt stops at its next checkpoint, and the job goes back into the queue to continue from there.
# Raise the 120 below if a Levenberg-Marquardt iteration takes longer than that. An epoch may be of any length.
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
source slurm/requeue.sh

# srun's status cannot be relied on to tell of a stop: with -K1, the first rank that exits with 75 has the
# others killed, and srun reports their signal instead. So the ranks of this node write to this file before
# any rank exits.
GNOPT_STOP_FILE=$(mktemp)
export GNOPT_STOP_FILE
trap 'rm -f "$GNOPT_STOP_FILE"' EXIT

# The shell hears a signal only while the ranks run in the background. srun passes it on to them.
warned=false
"${GNOPT_LAUNCH[@]}" "${GNOPT[@]}" train "$@" &
ranks=$!
trap 'warned=true; kill -USR1 "$ranks" || true' USR1

status=0
wait_through_signals "$ranks" || status=$?

# 138 is the signal itself, which came before gnopt was listening. Any status above 128 is that of a signal.
if [[ -s $GNOPT_STOP_FILE ]] || ((status == 138)) || { "$warned" && ((status > 128)); }; then
    status=75
fi
if ((status == 75)); then
    requeue
fi
exit "$status"
