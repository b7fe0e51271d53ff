#!/bin/bash
# Run any command with one GPU for each task. gnopt needs its cuda12 or cuda13 extra.
# From the project's root:  sbatch slurm/gpu.sbatch COMMAND EXPERIMENT.toml [--set KEY=VALUE ...]
#SBATCH --job-name=gnopt-gpu
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --time=00:30:00
#SBATCH --gpus-per-task=1
set -euo pipefail
source slurm/site.sh
"${GNOPT_LAUNCH[@]}" "${GNOPT[@]}" "$@" --device cuda
