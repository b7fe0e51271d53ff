"""What a command needs: the check before it builds a network, and the estimates of ``--dry-run``."""

import copy
import math
import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.checks import format_bytes, require_memory
from gnopt.cli.data import AnyModel, inputs_of
from gnopt.cli.experiment import Experiment, Solve
from gnopt.cli.loading import load
from gnopt.cli.networks import built_network, listed_parameters
from gnopt.cli.output import nearest_existing
from gnopt.cli.remembered import remembered_data
from gnopt.cli.report import Report
from gnopt.cli.table_data import is_for_table
from gnopt.cli.table_training import describe_table
from gnopt.curvature.matrix import GaussNewton
from gnopt.curvature.objective import Objective
from gnopt.curvature.store_panels import panel_samples
from gnopt.matrices.base import Matrix
from gnopt.matrices.jacobian import StackedJacobian
from gnopt.matrices.store.writer import block_bytes
from gnopt.models import gauss_newton
from gnopt.optimize.eigenbasis.descent import default_batch_size
from gnopt.parallel import Communicator
from gnopt.problems.training import EPOCH_VECTORS, TRAINING_VECTORS
from gnopt.solvers.approximation import Settings
from gnopt.solvers.auto import Automatic
from gnopt.solvers.base import Method
from gnopt.solvers.methods import as_method
from gnopt.solvers.switching import TYPICAL_ITERATIONS

_PROGRAM_BYTES = 300e6
"""Python, the libraries, and a thread's working arrays."""

_PYTORCH_BYTES = 400e6
"""What importing PyTorch for a CPU and running a small module adds to that."""

_RECORD_BYTES = 1e5
"""The plots and the record."""

_LEAST_VECTORS = {
    "train": TRAINING_VECTORS,
    "solve": 12,
    "scaling": 12,
    "spectrum": 12,
    "jacobian": 4,
    "influence": 12,
    "predict": 4,
}
"""How many float64 vectors of the parameters' length each rank holds, even with no preconditioner."""

_LARGEST_BUILT = 10**7
"""A dry run builds a network of up to this many parameters, which takes about 300 MB and a second."""

_STORED_ENTRY_WORK = 30
"""The multiply-adds that a product is counted for each entry that it reads from a store."""

_SOLVER_VECTORS = 16
_VECTORS_PER_EIGENVALUE = 24
"""A dry run's allowances of float64 vectors of the parameters' length."""

_FINGERPRINT_VECTORS = 3
"""A saved approximation has so many of the parameters' length, by which it recognises K."""

_TABLE_COPIES = 3
"""Each rank holds every row: as features, and as cells, which take up to twice as much."""

_BLOCKS_HELD = 6
"""Three on their way to the disk, and the copies of the one that is being computed."""


def _least_bytes(command: str, experiment: Experiment, count: int) -> int:
    if command != "train" or experiment.train.epochs is None or experiment.train.finish:
        return 8 * _LEAST_VECTORS[command] * count
    # A module keeps its own dtype, which is not known yet and is at least float32.
    dtype = experiment.model.dtype if experiment.model.module is None else "float32"
    return EPOCH_VECTORS * np.dtype(dtype).itemsize * count


def require_room(command: str, experiment: Experiment, count: int, xp: Any = np) -> None:
    """Refuse a model of so many parameters if it is too large for the command."""
    needed = _least_bytes(command, experiment, count)
    require_memory(needed, f"gnopt {command} on {count:,} parameters", xp, on_every_rank=True)


def dry_run(command: str, experiment: Experiment, ranks: int, report: Report) -> None:
    """Print the needs on this many ranks. Nothing is written."""
    count = listed_parameters(experiment.model)
    if count > _LARGEST_BUILT:
        require_room(command, experiment, count)
        vectors = format_bytes(_least_bytes(command, experiment, count))
        report.say("network", f"{count:,} parameters; a dry run details only up to {_LARGEST_BUILT:,}")
        report.say("memory", f"at least {vectors} on each rank, besides the samples and the preconditioner")
        return

    if command == "train" and experiment.train.epochs is not None:
        _describe_epochs(experiment, ranks, report)
        if not experiment.train.finish:
            return
        report.say("finish", f"up to {experiment.train.finish:,} iterations follow, with these needs")

    net, K, samples = _on_one_sample(command, experiment, report)
    report.say("network", f"{net}, {net.dtype}")
    report.say("matrix", f"order {K.shape[0]:,}, from {samples:,} samples on {counted_ranks(ranks)}")

    _describe_memory(_memory_needs(command, experiment, K, samples, ranks), report)
    if command == "jacobian":
        _describe_store(experiment, K, samples, ranks, report)
    else:
        _describe_solves(command, experiment, K, samples, ranks, report)


def _describe_memory(needs: dict[str, float], report: Report) -> None:
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in needs.items())
    report.say("memory", f"about {format_bytes(sum(needs.values()))} on each rank: {parts}")


def _describe_disk(results_bytes: float, experiment: Experiment, report: Report) -> None:
    free = shutil.disk_usage(nearest_existing(experiment.output)).free
    report.say("disk", f"at most {format_bytes(results_bytes)}; {format_bytes(free)} is free")


def _describe_epochs(experiment: Experiment, ranks: int, report: Report) -> None:
    """Print the needs of mini-batch steps."""
    settings = experiment.train
    assert settings.epochs is not None
    needs = {"the program": _PROGRAM_BYTES}
    if experiment.model.module is None:
        net, K, samples = _on_one_sample("train", experiment, report)
        batch_size = settings.batch_size or default_batch_size(samples, settings.epochs)
        steps_per_epoch = math.ceil(samples / batch_size)
        activations = K.jacobian.panels[0].model.structure.activations
        batch_bytes = min(batch_size, samples) * activations * K.dtype.itemsize
        needs |= _sample_needs(experiment, K, samples, ranks)
    else:
        loaded = load(experiment, Communicator(), np)
        from gnopt.cli.modules import mini_batch_sizes  # Loading has shown that PyTorch is there.

        net = loaded.net
        steps_per_epoch, batch_bytes = mini_batch_sizes(
            loaded.model, loaded.X, loaded.y, loaded.loss, settings
        )
        needs["PyTorch"] = _PYTORCH_BYTES
        if isinstance(loaded.X, np.ndarray):  # What a loader holds is its own affair.
            needs["samples"] = loaded.X.nbytes / ranks
    count = len(net.parameters)
    state_bytes = EPOCH_VECTORS * net.dtype.itemsize * count
    needs["a batch"] = 2 * batch_bytes / ranks  # Each activation has a sensitivity.
    needs["the optimiser"] = state_bytes

    report.say("network", f"{net}, {net.dtype}")
    _describe_memory(needs, report)
    # A checkpoint lies beside the one that it replaces.
    _describe_disk(2 * state_bytes + _RECORD_BYTES, experiment, report)
    steps = math.ceil(settings.epochs * steps_per_epoch)
    work = f"{steps:,} steps in {counted_epochs(settings.epochs)} on {counted_ranks(ranks)}"
    if ranks > 1:
        work += f"; each step sums {format_bytes(count * net.dtype.itemsize)} over the ranks"
    report.say("work", work)


def _on_one_sample(command: str, experiment: Experiment, report: Report) -> tuple[AnyModel, GaussNewton, int]:
    """Return the model, its K on one sample, and the number of samples."""
    model = experiment.model
    if model.module is not None:
        # Only the samples themselves tell the shapes of a module's batches, and what its loss counts.
        loaded = load(experiment, Communicator(), np)
        whole = loaded.matrix().objective
        return loaded.net, GaussNewton(whole.subset(np.array([_dearest_sample(whole)]))), whole.sample_count
    if is_for_table(experiment):
        loaded = load(experiment, Communicator(), np)
        assert loaded.table is not None
        describe_table(loaded.table, report)
        if command == "train":
            report.say("search", "some tens of smaller fits come first, to choose the weight decay")
        K = gauss_newton(loaded.net, loaded.X[:1], loaded.loss, memory_budget=model.memory_budget)
        return loaded.net, K, len(loaded.X)
    net = built_network(model)
    _, samples, sample_shape, _ = inputs_of(remembered_data(experiment), net)
    K = gauss_newton(net, np.zeros((1, *sample_shape)), model.loss, memory_budget=model.memory_budget)
    return net, K, samples


def _dearest_sample(objective: Objective) -> int:
    """Return a sample with the most activations, so that the estimates are on the safe side."""
    activations = [panel.model.structure.activations for panel in objective.jacobian.panels]
    return objective.data.spans[int(np.argmax(activations))].start


def counted_ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count:,} ranks"


def counted_epochs(epochs: float) -> str:
    return "1 epoch" if epochs == 1 else f"{epochs:g} epochs"


def _sample_needs(experiment: Experiment, K: GaussNewton, samples: int, ranks: int) -> dict[str, float]:
    """One rank's bytes for the data."""
    sample_bytes = K.objective.data[0].inputs.nbytes
    needs = {"samples": 2 * math.ceil(samples / ranks) * sample_bytes}  # K has a copy of its own.
    if is_for_table(experiment):
        needs["the whole table"] = _TABLE_COPIES * samples * sample_bytes
    return needs


def _memory_needs(
    command: str, experiment: Experiment, K: GaussNewton, samples: int, ranks: int
) -> dict[str, float]:
    """One rank's bytes by their use. Here and below, K is that of a single sample."""
    model = K.jacobian.panels[0].model
    share = math.ceil(samples / ranks)
    kept_entries = model.structure.activations
    if experiment.model.module is None:
        kept_entries += model.factor_entries
    worth_keeping = 8 * share * kept_entries
    needs = {
        "the program": _PROGRAM_BYTES,
        **_sample_needs(experiment, K, samples, ranks),
        "kept by K": min(K.memory_budget, worth_keeping),
    }
    if experiment.model.module is not None:
        needs["PyTorch and the module"] = _PYTORCH_BYTES + _module_bytes(K)
    if command == "jacobian":
        needs["blocks"] = _BLOCKS_HELD * block_bytes(K.memory_budget)
        return needs

    options = experiment.solve
    vectors = _SOLVER_VECTORS
    if command == "train":
        options = Solve(method=experiment.train.method)
    elif command == "spectrum":
        options = Solve()
        vectors = _VECTORS_PER_EIGENVALUE * experiment.spectrum.eigenvalues
    needs[f"preconditioner ({options.method})"] = _preconditioner_bytes(K, samples, options, ranks)
    needs["vectors"] = 8 * K.shape[0] * vectors
    return needs


def _module_bytes(K: GaussNewton) -> int:
    """The user's module, and K's copies of it: one in its own dtype, and one in float64."""
    source: Any = K.objective.model.source
    count = sum(parameter.numel() for parameter in source.module.parameters())
    return K.dtype.itemsize * (count + K.shape[0]) + 8 * count


def _describe_store(experiment: Experiment, K: GaussNewton, samples: int, ranks: int, report: Report) -> None:
    outputs = K.jacobian.shape[0]
    rows = samples * outputs
    store_bytes = rows * K.shape[0] * K.dtype.itemsize
    free = shutil.disk_usage(nearest_existing(experiment.store)).free
    disk = f"at most {format_bytes(store_bytes)}; {format_bytes(free)} is free"
    if store_bytes > free:
        disk += ", which is too little unless enough rows are zero"
    report.say("disk", disk)

    panels = math.ceil(samples / panel_samples(samples, outputs))
    writers = min(ranks, panels)
    each = format_bytes(store_bytes / writers)
    report.say("work", f"{rows:,} x {K.shape[0]:,} entries, of which {writers:,} ranks write {each} each")


def _describe_solves(
    command: str, experiment: Experiment, K: GaussNewton, samples: int, ranks: int, report: Report
) -> None:
    vector_bytes = 8 * K.shape[0]
    results_bytes = 4 * vector_bytes + _RECORD_BYTES
    for options in _kept_approximations(command, experiment):
        results_bytes += _FINGERPRINT_VECTORS * vector_bytes + _preconditioner_bytes(K, samples, options, 1)
    _describe_disk(results_bytes, experiment, report)

    multiply_adds = samples * K.costs.product / ranks
    summed = format_bytes(vector_bytes if ranks > 1 else 0)
    solves = experiment.train.full_steps if command == "train" else 1
    report.say(
        "work",
        f"a product takes {multiply_adds:.2g} multiply-adds on each rank, and sums {summed} over the ranks; "
        f"expect about {solves * TYPICAL_ITERATIONS:,} products",
    )


def _kept_approximations(command: str, experiment: Experiment) -> Iterator[Solve]:
    """Yield the settings of each approximation that the command would save."""
    if not experiment.solve.reuse:
        return
    if command == "solve" and experiment.solve.approximation is None:
        yield experiment.solve
    if command == "spectrum":
        for method in experiment.spectrum.methods:
            for rank in experiment.spectrum.ranks_of(method):
                yield Solve(method=method, rank=rank)


def _preconditioner_bytes(K: GaussNewton, samples: int, options: Solve, ranks: int) -> float:
    """Return the most that one rank holds. The automatic choice gets the larger of its usual methods."""
    sizes = _Sizes(K, samples, options.from_store)
    settings = Settings(options.tol, options.rank, options.max_bytes)

    def on_one_rank(method: Method) -> float:
        if method.unmet_need(sizes) is not None:
            return 0.0
        if method.is_replicated:  # The matrices are held beside their eigenvectors.
            return 2 * method.nbytes(sizes, settings)
        return method.nbytes(sizes, settings) / ranks

    method = as_method(options.method)
    limits = []
    if isinstance(method, Automatic):
        limits.append(max(map(on_one_rank, method.usual_choices)))
        # Each rank is taken to have this process's memory.
        limits.append(Settings(max_bytes=options.max_bytes, is_automatic=True).budget(K))
    else:
        limits.append(on_one_rank(method))
    if options.max_bytes is not None:
        limits.append(options.max_bytes / ranks)
    return min(limits)


class _Sizes(Matrix):
    """The sizes and costs that K would have with all the samples, from which a method tells its memory."""

    def __init__(self, K: GaussNewton, samples: int, from_store: bool) -> None:
        order = K.shape[0]
        rows = samples * K.jacobian.shape[0]
        if from_store:  # Its rows are dense, and it knows no layers.
            product: float = _STORED_ENTRY_WORK * rows * order
            self.jacobian = StackedJacobian([], order, K.dtype)
        else:
            product = samples * K.costs.product
            self.jacobian = copy.copy(K.jacobian)
        self.jacobian.shape = (rows, order)
        super().__init__(order, K.dtype, K.costs._replace(product=product))

    def _product(self, vectors: Array) -> Array:
        raise NotImplementedError("a dry run has no samples")
