#!/bin/bash
# Run one command for each value of one key, as a job array with an index for each value.
# The results go to runs/sweep-JOB/INDEX, beside the experiment file. From the project's root:
#   sbatch --array=0-2 slurm/sweep.sbatch solve EXPERIMENT.toml solve.damping 1e-2 1e-3 1e-4
#SBATCH --job-name=gnopt-sweep
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --time=00:30:00
set -euo pipefail
source slurm/site.sh

command=$1 experiment=$2 key=$3 values=("${@:4}")
index=${SLURM_ARRAY_TASK_ID:?submit this with --array=0-$((${#values[@]} - 1))}
value=${values[index]:?there are only ${#values[@]} values}
"${GNOPT_LAUNCH[@]}" "${GNOPT[@]}" "$command" "$experiment" \
    --set "$key=$value" --set "output=runs/sweep-$SLURM_ARRAY_JOB_ID/$index"
