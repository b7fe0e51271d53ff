#!/bin/bash
# Write an experiment's Jacobian. Its output folder must be on a file system that all nodes share.
# If the time runs out, submit it again, with any number of tasks: only the missing blocks are written.
# From the project's root:  sbatch slurm/jacobian.sbatch EXPERIMENT.toml [--set KEY=VALUE ...]
#SBATCH --job-name=gnopt-jacobian
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --time=00:30:00
set -euo pipefail
source slurm/site.sh
"${GNOPT_LAUNCH[@]}" "${GNOPT[@]}" jacobian "$@"
