# For the scripts that outlast their time limit.

# Put this job back into the queue, unless that has been done too often. Slurm then ends it.
requeue() {
    if ((${SLURM_RESTART_COUNT:-0} < GNOPT_MAX_RESTARTS)); then
        scontrol requeue "$SLURM_JOB_ID"
    fi
}

# Wait for the background process $1, and return its status. A signal would make a plain wait return early.
wait_through_signals() {
    while kill -0 "$1" 2>/dev/null; do
        wait "$1" || true
    done
    wait "$1"
}
