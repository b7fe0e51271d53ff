#!/bin/bash
# Time one command on 1, 2, 4, ... of the job's tasks, and on all of them.
# The records go to runs/scaling-JOB/TASKS, beside the experiment file. From the project's root:
#   sbatch --ntasks=64 slurm/scaling.sbatch solve EXPERIMENT.toml [--set KEY=VALUE ...]
#SBATCH --job-name=gnopt-scaling
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --time=00:30:00
set -euo pipefail
source slurm/site.sh

for ((tasks = 1; ; tasks = 2 * tasks < SLURM_NTASKS ? 2 * tasks : SLURM_NTASKS)); do
    "${GNOPT_LAUNCH[@]}" --ntasks="$tasks" "${GNOPT[@]}" "$@" --set "output=runs/scaling-$SLURM_JOB_ID/$tasks" |
        sed -n "s/^time */$tasks tasks: /p"
    ((tasks < SLURM_NTASKS)) || break
done
