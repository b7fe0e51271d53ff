"""Time gnopt's operations beside their best peers, and print the worst ratio first.

A row's name is "area: operation, interface, size, dtype". The areas are the files in scores/areas.
Each row is also shown on standard error as soon as it is done.
"""

import argparse
import re
import sys
import time

import numpy as np
from scores import processes, report
from scores.rows import DTYPES, SIZES, Case, all_rows


def parsed_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, help="draws the shapes and the data; by default a fresh one")
    add("--only", default="", metavar="PATTERN", help="a regular expression for the rows' names")
    add("--size", choices=SIZES)
    add("--dtype", choices=DTYPES)
    add("--measures", action="store_true", help="run the long, fixed workloads instead")
    add("--once", action="store_true", help="do not run again without AVX-512")
    add("--cpu-time", action="store_true", help="one thread and CPU time, for a busy machine")
    add("--markdown", action="store_true", help="print the tables of docs/benchmarks.md")
    add("--list", action="store_true", help="only print the rows' names")
    return parser.parse_args()


def chosen_cases(arguments, seed):
    """Rows that share a size and a dtype come together, so that they can share their models too."""
    cases = []
    for size in [arguments.size] if arguments.size else SIZES:
        for dtype in [arguments.dtype] if arguments.dtype else DTYPES:
            for row in all_rows().values():
                if row.is_measure == arguments.measures and size in row.sizes and dtype in row.dtypes:
                    cases += [Case(row.name, variant, size, dtype, seed) for variant in row.variants]
    return [case for case in cases if re.search(arguments.only, case.name)]


def main():
    arguments = parsed_arguments()
    seed = arguments.seed
    if seed is None:
        seed = int(np.random.default_rng().integers(10**6))
    cases = chosen_cases(arguments, seed)
    if not cases:
        sys.exit(f"no row matches {arguments.only!r}; --list shows their names")
    if arguments.list:
        print("\n".join(case.name for case in cases))
        return

    passes = {"": {}}
    if not processes.has_avx512():
        print("This processor has no AVX-512, so each row runs once.")
    elif not arguments.once:
        passes[", without AVX-512"] = processes.without_avx512()

    scores = []
    start = time.perf_counter()
    for suffix, environment in passes.items():
        with processes.Worker(environment, arguments.cpu_time) as worker:
            print(f"Seed {seed}{suffix}: {worker.describe()}", flush=True)
            for case in cases:
                scores.append(worker.score(case)._replace(name=case.name + suffix))
                elapsed = time.perf_counter() - start
                print(f"{elapsed:4.0f} s {report.line(scores[-1])}", file=sys.stderr)
    print(report.markdown(len(passes) * cases, scores) if arguments.markdown else report.text(scores))
    sys.exit(any(score.failure for score in scores))


if __name__ == "__main__":
    main()
