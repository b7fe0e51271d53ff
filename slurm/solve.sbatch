#!/bin/bash
# Solve with an experiment's Gauss-Newton matrix. The tasks divide the samples and the preconditioner.
# From the project's root:  sbatch slurm/solve.sbatch EXPERIMENT.toml [--set KEY=VALUE ...]
#SBATCH --job-name=gnopt-solve
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --time=00:30:00
set -euo pipefail
source slurm/site.sh
"${GNOPT_LAUNCH[@]}" "${GNOPT[@]}" solve "$@"
