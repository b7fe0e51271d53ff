"""``--dry-run``: the memory, disk and work that an experiment needs, from the shapes of its data alone."""

import shutil
from typing import Any

import numpy as np

from gnopt.checks import format_bytes
from gnopt.cli.data import inputs_of
from gnopt.cli.experiment import Experiment
from gnopt.cli.loading import built_network
from gnopt.cli.report import Report, nearest_existing
from gnopt.matrices.store.writer import block_bytes
from gnopt.nn.curvature.gauss_newton import gauss_newton
from gnopt.solvers.auto import TYPICAL_ITERATIONS
from gnopt.solvers.hierarchical.compression import DEFAULT_NUMBERS
from gnopt.solvers.kronecker import kronecker_numbers
from gnopt.solvers.low_rank import DEFAULT_RANK
from gnopt.solvers.rows import repaid_rows, row_numbers

_PROGRAM_BYTES = 300e6
"""Python, the libraries, and a thread's working arrays."""


def dry_run(command: str, experiment: Experiment, ranks: int, report: Report) -> None:
    """Print the needs on this many ranks. Nothing is written."""
    settings, net = experiment.model, built_network(experiment.model)
    _, samples, shape = inputs_of(experiment.data, net)
    K = gauss_newton(net, np.zeros((1, *shape)), settings.loss, memory_budget=settings.memory_budget)
    model, order, itemsize, share = K.jacobian.model, K.shape[0], net.dtype.itemsize, -(-samples // ranks)
    rows, product = samples * model.anatomy.outputs, samples * K.costs.product
    report.say("network", f"{net}, {net.dtype}")
    report.say("matrix", f"order {order:,}, from {samples:,} samples on {ranks:,} rank{'s' * (ranks > 1)}")

    kept = min(K.memory_budget, 8 * share * (model.anatomy.activations + model.factor_entries))
    needs: dict[str, Any] = {
        "the program": _PROGRAM_BYTES,
        "samples": 2 * share * itemsize * np.prod(shape),
        "kept by K": kept,
    }
    if command == "jacobian":
        needs["blocks"] = 6 * block_bytes(K.memory_budget)
    else:
        options = (
            experiment.solve
            if command == "solve"
            else experiment.solve.model_construct(
                method=experiment.train.method if command == "train" else "auto"
            )
        )
        sampled, low = (
            min(rows, options.rank or repaid_rows(row_numbers(K), 10 * product)),
            options.rank or DEFAULT_RANK,
        )
        numbers = {
            "hierarchical": (3 * options.rank if options.rank else DEFAULT_NUMBERS) * order / ranks,
            "low_rank": low * (order + low) / ranks,
            "sampled": sampled * (sampled + row_numbers(K)) / ranks,
            "rows": rows * (rows + row_numbers(K)) / ranks,
            "direct": order**2 / ranks,
        } | {method: 2 * kronecker_numbers(K, method) for method in ("kronecker", "units")}
        usual = max(numbers["sampled"], numbers["kronecker"])
        preconditioner = 8 * (usual if options.method == "auto" else numbers.get(options.method, order))
        needs |= {f"preconditioner ({options.method})": min(preconditioner, options.max_bytes or np.inf)}
        needs |= {
            "vectors": 8 * order * (24 * experiment.spectrum.eigenvalues if command == "spectrum" else 16)
        }
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in needs.items())
    report.say("memory", f"about {format_bytes(sum(needs.values()))} on each rank: {parts}")

    disk = rows * order * itemsize if command == "jacobian" else 32 * order + 1e5
    free = shutil.disk_usage(nearest_existing(experiment.output)).free
    verdict = "" if disk <= free else ", which is too little unless enough rows are zero"
    report.say("disk", f"at most {format_bytes(disk)}; {format_bytes(free)} is free{verdict}")
    if command == "jacobian":
        report.say(
            "work", f"{rows:,} x {order:,} entries, of which each rank writes {format_bytes(disk / ranks)}"
        )
        return
    solves = experiment.train.max_iterations if command == "train" else 1
    report.say(
        "work",
        f"a product takes {product / ranks:.2g} multiply-adds on each rank, and sums "
        f"{format_bytes(8 * order * (ranks > 1))} "
        f"over the ranks; expect about {solves * TYPICAL_ITERATIONS:,} products",
    )
