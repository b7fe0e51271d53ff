"""Time and peak memory as the samples grow, each case in a new process without PyTorch."""

import subprocess
import sys

from workloads import describe_machine, median_time, peak_megabytes, random_queries, timed, workload

CASES = [("wide", 20_000), ("wide", 40_000), ("wide", 60_000), ("autoencoder", 5000)]


def measure(name, samples):
    workload(name, 2000).matrix()[:600:7, ::400]  # Loads the compiled kernels.
    work = workload(name, samples)
    K, set_up = timed(work.matrix)
    v, rows, cols = random_queries(K)
    product = median_time(lambda: K @ v, rounds=2)
    _, diagonal = timed(K.diagonal)
    block = median_time(lambda: K.block(rows, cols), rounds=1)
    print(
        f"{name:12}{samples:8}{set_up:9.3f}{product:9.3f}{diagonal:9.3f}{block:9.3f}{peak_megabytes():9.0f}"
    )


if len(sys.argv) > 1:
    measure(sys.argv[1], int(sys.argv[2]))
else:
    describe_machine()
    print(f"{'':12}{'samples':>8}{'set-up':>9}{'K @ v':>9}{'diagonal':>9}{'block':>9}{'peak MB':>9}")
    for name, samples in CASES:
        subprocess.run([sys.executable, __file__, name, str(samples)], check=True)
