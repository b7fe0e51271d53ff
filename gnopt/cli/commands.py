"""The commands that run an experiment file."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import gnopt
from gnopt.backend import Array, batches, to_host
from gnopt.checks import format_bytes
from gnopt.cli.data import AnyModel
from gnopt.cli.dry_run import counted_epochs, counted_ranks
from gnopt.cli.interruption import stop_requested
from gnopt.cli.kept import KeptApproximation
from gnopt.cli.loading import Loaded
from gnopt.cli.output import APPROXIMATION, APPROXIMATIONS, BEST, CHECKPOINT, MODEL
from gnopt.cli.plots import Curve, line_plot, png
from gnopt.cli.report import Report
from gnopt.cli.system import system_of
from gnopt.cli.table_training import attach_table_model, reported_search
from gnopt.curvature.matrix import GaussNewton
from gnopt.errors import BudgetError, ConvergenceError, InputError
from gnopt.matrices.base import Matrix
from gnopt.models import make_objective
from gnopt.nn.network import Network
from gnopt.parallel import Communicator
from gnopt.problems.factorization.fit import Factorization
from gnopt.problems.training import INTERRUPTED, Run
from gnopt.solvers.solve import Solution

_PREDICTION_BATCH = 512
"""Samples at a time, so that the activations of a large validation set are never all held."""


def train(loaded: Loaded, report: Report) -> None:
    """Train the network. The same command resumes a run that was interrupted."""
    model = loaded.experiment.model
    settings = loaded.experiment.train
    if model.reduction != "mean":
        raise InputError("training minimises the mean loss, but model.reduction is 'sum'")
    validation = loaded.validation()
    start = loaded.model
    options = settings.model_dump()
    found = None
    if loaded.table is not None:
        found = reported_search(loaded, report)
        start = found.start
        options = found.options
    with report.phase("train"):
        run = gnopt.train(
            start,
            loaded.X,
            loaded.y,
            loaded.loss,
            validation=validation,
            checkpoint=report.folder / CHECKPOINT,
            interrupt=stop_requested,
            comm=loaded.comm,
            memory_budget=model.memory_budget,
            **options,
        )
    # A run that was interrupted has the same status as one that reached its limit.
    if run.message.startswith(INTERRUPTED):
        report.say("interrupted", "a signal stopped the run at its checkpoint; the same command continues it")
        training = [entry._asdict() for entry in run.history]
        loss = run.history[-1].value
        report.results |= {"status": "interrupted", "loss": loss, "training": training}
        return

    describe_run(run, report, settings.epochs)
    if found is None:
        report.attach(MODEL, loaded.file_of(run.network))
    else:
        attach_table_model(run.network, loaded, found, report)
    seconds = [entry.seconds for entry in run.history]
    curves: dict[str, Curve] = {"training": (seconds, [entry.value for entry in run.history])}
    if validation is not None:
        report.attach(BEST, loaded.file_of(run.best_network))
        losses = [entry.validation or 0 for entry in run.history]
        curves["validation"] = (seconds, losses)
        report.say("validation", f"loss {losses[-1]:.6g}; the lowest was {min(losses):.6g}")
        if model.loss == "cross_entropy" and model.loss_function is None:
            _report_accuracy(run.network, validation, report)
    report.attach("training.png", line_plot(curves, "seconds", "loss"))


def _report_accuracy(trained: Any, validation: tuple[Any, Any], report: Report) -> None:
    share: float | None
    if isinstance(trained, Network):
        share = accuracy(trained, validation, report.comm)
    else:
        share = _accuracy_of_module(trained, validation, report.comm)
    if share is not None:
        report.results["accuracy"] = share
        report.say("accuracy", f"{share:.2%} for the last network")


def jacobian(loaded: Loaded, report: Report) -> None:
    """Write the Jacobian as memory-mapped column blocks."""
    settings = loaded.experiment.jacobian
    folder = loaded.experiment.store
    write_store(described_matrix(loaded, report), folder, report)
    if settings.hmlp is None:
        return
    with report.phase("export"):
        files = gnopt.export_hmlp(folder, settings.hmlp, drop_biases=settings.drop_biases, comm=loaded.comm)
    report.say("export", f"{files[0]}, for HMLP to read with d = {files.d}, n = {files.n}, nb = {files.nb}")
    report.results["hmlp"] = {"d": files.d, "n": files.n, "nb": files.nb}


def solve(loaded: Loaded, report: Report) -> None:
    """Solve (K + damping·I)x = b, and check the true residual."""
    settings = loaded.experiment.solve
    K = described_matrix(loaded, report)
    solved, approximated, b, building, options = system_of(loaded.experiment, K, loaded.y_for_solve)
    kept = KeptApproximation(
        report, APPROXIMATION, approximated, building | {"from_store": settings.from_store}, settings.reuse
    )

    solution: Solution | None
    if settings.approximation is not None:
        with report.phase("load"):
            P = gnopt.load_approximation(settings.approximation, expect=approximated)
        report.say("loaded", f"the {P.method} approximation in {settings.approximation}")
        solution = reported_solve(solved, b, report, preconditioner=P, **options)
    else:
        solution = _solved_with_kept(solved, b, kept, options)
    if solution is None:
        if solved is not approximated:
            with report.phase("store"):
                options["preconditioner"] = gnopt.approximate(approximated, **building)
        solution = reported_solve(solved, b, report, **options)
        with report.phase("save"):
            kept.save(solution.preconditioner)
    report.attach("right_hand_side.npy", _npy(b))
    report.attach("convergence.png", convergence_plot([solution]))


def _solved_with_kept(
    K: Matrix, b: Array, kept: KeptApproximation, options: dict[str, Any]
) -> Solution | None:
    """The solution with the approximation that an earlier run saved, or None if a new one is needed."""
    report = kept.report
    with report.phase("load"):
        P = kept.reused()
    if P is None:
        return None
    try:
        return reported_solve(K, b, report, preconditioner=P, **options)
    except ConvergenceError:
        # The automatic choice may have stopped at a weak method, for an easier right-hand side or rtol.
        if options["method"] != "auto":
            raise
    report.say("rebuilding", f"the saved {P.method} approximation is too weak for this solve")
    del report.results["reused"]
    return None


def spectrum(loaded: Loaded, report: Report) -> None:
    """Plot the largest eigenvalues, the spectral density, and each approximation's error against its size."""
    settings = loaded.experiment.spectrum
    damping = loaded.experiment.damping
    seed = loaded.experiment.solve.seed
    reuse = loaded.experiment.solve.reuse
    K = described_matrix(loaded, report)
    count = min(settings.eigenvalues, K.shape[0])
    with report.phase("eigenvalues"):
        values = gnopt.eigenpairs(K, count, rtol=1e-5, seed=seed)[0].tolist()
    report.say("eigenvalues", f"the largest {len(values)} fall from {values[0]:.4g} to {values[-1]:.4g}")
    report.results["eigenvalues"] = values
    numbers = range(1, len(values) + 1)
    report.attach("eigenvalues.png", line_plot({"K": (numbers, values)}, "number", "eigenvalue"))
    if settings.density:
        _report_density(K, report, probes=settings.probes, steps=settings.steps, seed=seed)

    curves: dict[str, Curve] = {}
    report.results["approximations"] = {}
    for method in settings.methods:
        ranks = settings.ranks_of(method)
        with report.phase(method):
            sizes, errors = _sizes_and_errors(K, method, ranks, report, reuse, damping=damping, seed=seed)
        curves[method] = (sizes, errors)
        report.results["approximations"][method] = {"bytes": sizes, "errors": errors}
    report.attach("approximations.png", line_plot(curves, "bytes", "relative error", x_scale="log"))


def _report_density(K: Matrix, report: Report, **options: int) -> None:
    """Plot the density of all the eigenvalues, and keep its numbers."""
    with report.phase("density"):
        estimate = gnopt.spectral_density(K, **options)
    mean = estimate.mean(lambda eigenvalues: eigenvalues)
    report.say("density", f"the mean eigenvalue is {mean:.4g} ± {mean.error:.2g}")
    report.results["density"] = {"mean": mean.value, "mean_error": mean.error, "width": estimate.width}
    report.attach("density.png", png(estimate.plot()))

    names = ("grid", "density", "error", "nodes", "weights")
    arrays = io.BytesIO()
    np.savez(arrays, **{name: getattr(estimate, name) for name in names})
    report.attach("density.npz", arrays.getvalue())


def _sizes_and_errors(
    K: GaussNewton, method: str, ranks: Sequence[int | None], report: Report, reuse: bool, **options: Any
) -> Curve:
    """The bytes and the measured error of the method's approximation at each rank that fits."""
    sizes = []
    errors = []
    for rank in ranks:
        building: dict[str, Any] = options | {"method": method, "rank": rank}
        stem = method if rank is None else f"{method}-{rank}"
        kept = KeptApproximation(report, f"{APPROXIMATIONS}/{stem}.npz", K, building, reuse)
        try:
            P = kept.reused()
            if P is None:
                P = gnopt.approximate(K, **building)
                kept.save(P)
        except BudgetError as error:
            report.say(method, f"skipped: {error}")
            continue
        summary = f"{format_bytes(P.total_nbytes)}, error {P.error:.2g}"
        if rank is not None:
            summary += f", rank {rank}"
        report.say(method, summary)
        sizes.append(P.total_nbytes)
        errors.append(P.error)
    return sizes, errors


def described_matrix(loaded: Loaded, report: Report) -> GaussNewton:
    with report.phase("set-up"):
        K = loaded.matrix()
    describe(K, report, loaded.net)
    return K


def describe(K: GaussNewton, report: Report, net: AnyModel) -> None:
    order = K.shape[0]
    report.say("network", f"{net}, {K.dtype}")
    report.say(
        "matrix",
        f"order {order:,} ({format_bytes(order**2 * K.dtype.itemsize)} if stored), "
        f"from {K.samples:,} samples on {counted_ranks(K.comm.size)}",
    )
    report.results |= {"parameters": order, "samples": K.samples}


def accuracy(net: Network, data: tuple[Array, Array], comm: Communicator) -> float:
    """The share of all ranks' samples whose likeliest class is the target's."""
    X, y = data
    labels = y.argmax(axis=1) if y.ndim == 2 else y
    right = 0
    for part in batches(len(X), _PREDICTION_BATCH):
        guesses = to_host(net(X[part]).argmax(axis=1))
        right += int((guesses == labels[part]).sum())
    return comm.total(right) / comm.total(len(X))


def _accuracy_of_module(module: Any, data: tuple[Any, Any], comm: Communicator) -> float | None:
    """The same, or None unless each sample has one row of logits."""
    objective = make_objective(module, *data, "cross_entropy", comm=comm, memory_budget=0)
    if len(objective.model.structure.output_shape) != 1:
        return None
    right = 0
    for batch in objective.data:
        y: Any = batch.targets
        labels = y.argmax(axis=1) if y.ndim == 2 else y
        right += int((objective.model.outputs(batch).argmax(axis=1) == labels).sum())
    return comm.total(right) / objective.sample_count


def describe_run(run: Run | Factorization, report: Report, epochs: float | None = None) -> None:
    length = _length_of_run(len(run.history) - 1, epochs)
    report.say("training", f"loss {run.history[0].value:.6g} to {run.loss:.6g} in {length}")
    report.say("status", f"{run.status}: {run.message}")
    report.results |= {
        "status": run.status,
        "loss": run.loss,
        "training": [entry._asdict() for entry in run.history],
    }


def _length_of_run(entries: int, epochs: float | None) -> str:
    """In words, from the history's entries after the start: one for each epoch, and then each iteration."""
    if epochs is None:
        return f"{entries} iterations"
    iterations = entries - math.ceil(epochs)
    if iterations <= 0:
        return counted_epochs(epochs)
    return f"{counted_epochs(epochs)} and {iterations} iterations"


def write_store(K: GaussNewton, folder: Path, report: Report) -> None:
    with report.phase("store"):
        store = gnopt.write_jacobian(K, folder)
    report.say(
        "store",
        f"{store.shape[0]:,} x {store.shape[1]:,} in {len(store.blocks):,} blocks, "
        f"{format_bytes(store.nbytes)}; {store.shape[0] - store.kept_rows:,} zero rows dropped, "
        f"{store.zero_columns:,} zero columns",
    )
    report.results |= {"store_shape": store.shape, "store_bytes": store.nbytes, "kept_rows": store.kept_rows}


def reported_solve(K: Matrix, b: Array, report: Report, **options: Any) -> Solution:
    with report.phase("solve"):
        solution = gnopt.solve(K, b, **options)
    nbytes = solution.preconditioner.total_nbytes
    size = format_bytes(nbytes)
    if nbytes > 0:
        dense_bytes = 8 * K.shape[0] ** 2
        size += f", {nbytes / dense_bytes:.1%} of K"
    report.say("method", f"{solution.method} ({size}): {solution.reason}")
    report.say("solution", f"{solution.iterations} iterations, true residual {solution.residual:.2e}")
    report.results |= {
        name: getattr(solution, name) for name in ("method", "reason", "iterations", "residual", "history")
    }
    report.attach("solution.npy", _npy(solution.x))
    return solution


def convergence_plot(solutions: list[Solution]) -> bytes:
    curves: dict[str, Curve] = {s.method: (range(len(s.history)), s.history) for s in solutions}
    return line_plot(curves, "iteration", "relative residual")


def _npy(array: Array) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, to_host(array))
    return buffer.getvalue()
