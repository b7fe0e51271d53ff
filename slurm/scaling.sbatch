#!/bin/bash
# Plot the strong and weak scaling of an experiment's solve, on 1, 2, 4, ... of the job's tasks and on all.
# scaling.png and scaling.csv go to the experiment's output folder. From the project's root:
#   sbatch --ntasks=64 slurm/scaling.sbatch EXPERIMENT.toml [--min-ranks N] [--set KEY=VALUE ...]
# Or time any other command as a whole. Its records go to runs/scaling-JOB/TASKS, beside the experiment file:
#   sbatch --ntasks=64 slurm/scaling.sbatch train EXPERIMENT.toml [--set KEY=VALUE ...]
#SBATCH --job-name=gnopt-scaling
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --time=00:30:00
set -euo pipefail
source slurm/site.sh

case ${1-} in
train | jacobian | solve | spectrum | influence | predict) ;;
scaling) exec "${GNOPT_LAUNCH[@]}" "${GNOPT[@]}" "$@" ;;
*) exec "${GNOPT_LAUNCH[@]}" "${GNOPT[@]}" scaling "$@" ;;
esac

for ((tasks = 1; ; tasks = 2 * tasks < SLURM_NTASKS ? 2 * tasks : SLURM_NTASKS)); do
    # Few tasks cannot cover all the job's nodes, and srun would warn of that.
    nodes=$((tasks < SLURM_JOB_NUM_NODES ? tasks : SLURM_JOB_NUM_NODES))
    "${GNOPT_LAUNCH[@]}" --nodes="$nodes" --ntasks="$tasks" "${GNOPT[@]}" "$@" \
        --set "output=runs/scaling-$SLURM_JOB_ID/$tasks" |
        sed -n "s/^time */$tasks tasks: /p"
    ((tasks < SLURM_NTASKS)) || break
done
