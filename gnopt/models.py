"""From a user's model, samples and loss to their objective, and its Gauss-Newton or Fisher matrix."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gnopt.autodiff.tracer import Tracer
from gnopt.backend import Array, namespace, placed, read_only, to_host
from gnopt.checks import finite_array, one_of, real_array, whole_number, working_dtype
from gnopt.curvature.batches import Batch, Batches
from gnopt.curvature.fisher import empirical, sampled
from gnopt.curvature.matrix import GaussNewton
from gnopt.curvature.model import Model, work_entries
from gnopt.curvature.objective import Objective
from gnopt.curvature.snapshot import held
from gnopt.curvature.source import Source
from gnopt.device import limited_by
from gnopt.errors import InputError
from gnopt.losses.base import Loss
from gnopt.mapped import memmap_behind
from gnopt.matrices.base import checked_budget
from gnopt.nn.inputs import require_inputs_only
from gnopt.nn.network import Network
from gnopt.parallel import Communicator, communicator
from gnopt.sources.checks import require_consistent, require_factors_on_samples
from gnopt.sources.losses import EXAMINED_SAMPLES, Example, fitted_loss, targets_for
from gnopt.sources.network import NetworkSource


@limited_by("memory_budget")
def gauss_newton(
    net: Any,
    X: Any,
    loss: Any = "squared",
    *,
    y: Any = None,
    reduction: str = "mean",
    sample_weights: Any = None,
    comm: Any = None,
    memory_budget: int | None = None,
) -> GaussNewton:
    """K = Σₙ wₙ·Jₙᵀ Hₙ Jₙ over the samples X, divided by their number if ``reduction`` is ``"mean"``.

    ``net`` is a network, a PyTorch module or a ``Source``. Jₙ is the derivative of sample n's outputs by the
    p parameters, and Hₙ the Hessian of ``loss`` in those outputs. The loss is ``"squared"``,
    ``"cross_entropy"``, ``"binary_cross_entropy"``, a ``Loss``, a loss object of PyTorch's or a convex
    ``loss(outputs, targets)`` in PyTorch. The targets ``y`` are needed only by a loss whose Hessian depends
    on them. The weights wₙ are ``sample_weights``, or 1.

    K is p × p. It holds a copy of X in the model's dtype, plus at most ``memory_budget`` bytes that save
    work: by default an eighth of the memory, up to 512 MiB, or a quarter of the GPU's if X or the parameters
    are CuPy arrays. A memmap that is larger than the budget is streamed instead. With ``comm``, an mpi4py
    communicator, each rank passes its own samples, if it has any.

    For a module, X may also be a dictionary or tuple of arrays, a ``Dataset``, a ``DataLoader`` or a list of
    batches. If all ranks pass the same data for a module, each takes a share.
    """
    objective = make_objective(
        net,
        X,
        y,
        loss,
        reduction=reduction,
        sample_weights=sample_weights,
        comm=comm,
        memory_budget=memory_budget,
    )
    return GaussNewton(objective)


@limited_by("memory_budget")
def fisher(
    net: Any,
    X: Any,
    loss: Any = "squared",
    *,
    kind: str = "empirical",
    draws: int = 1,
    seed: int = 0,
    y: Any = None,
    reduction: str = "mean",
    sample_weights: Any = None,
    comm: Any = None,
    memory_budget: int | None = None,
) -> GaussNewton:
    """F = Σₙ wₙ·gₙgₙᵀ, scaled as K is, where gₙ is the gradient of sample n's loss in the parameters.

    The ``"empirical"`` Fisher takes gₙ at the sample's targets. The ``"sampled"`` one takes it at labels that
    are drawn from the model, once, and averages over that many ``draws``; its expectation is K. The entries
    and the diagonal take one backward pass for each draw, however many outputs there are. The other
    arguments are those of ``gauss_newton``.
    """
    ranks = communicator(comm)
    with ranks.validating() as same:
        kind = one_of(kind, ("empirical", "sampled"), "kind")
        draws = whole_number(draws, "draws")
        seed = whole_number(seed, "seed", 0)
        if kind == "empirical" and draws != 1:
            raise InputError('the empirical Fisher draws nothing; draws= belongs to kind="sampled"')
        same["settings"] = (kind, draws, seed)
    objective = make_objective(
        net,
        X,
        y,
        loss,
        reduction=reduction,
        sample_weights=sample_weights,
        comm=ranks,
        memory_budget=memory_budget,
    )
    if kind == "empirical":
        return GaussNewton(empirical(objective))
    return GaussNewton(sampled(objective, draws, seed))


@limited_by("memory_budget")
def make_objective(
    net: Any,
    X: Any,
    y: Any,
    loss: Any,
    *,
    reduction: str = "mean",
    sample_weights: Any = None,
    comm: Any = None,
    memory_budget: int | None = None,
    checks_outputs: bool = True,
    for_draws: bool = False,
) -> Objective:
    """Return the objective for the arguments of ``gauss_newton``, on a snapshot of them. Collective.

    Unless it ``checks_outputs``, the model is not run on all the samples to see that those are finite.
    ``for_draws`` lays out a network's samples for drawing mini-batches, and not for products with K.
    """
    ranks = communicator(comm)
    one_of(reduction, ("mean", "sum"), "reduction")
    if is_module(net):
        from gnopt.sources.pytorch.objective import module_objective  # It imports PyTorch.

        weights_for = partial(checked_weights, sample_weights)
        return module_objective(net, X, y, loss, reduction, weights_for, ranks, memory_budget, checks_outputs)

    with ranks.together():
        X = _checked_inputs(X, net)
        source = _as_source(net, X)
        xp = namespace(source.parameters)
        memory_budget = checked_budget(memory_budget, xp)
        structure = source.structure(X.shape[1:])
        needs_checks = not isinstance(source, NetworkSource)  # Tracing a network has shown as much already.
        if needs_checks:
            require_consistent(source, structure)
        own_example = _example(source, X, y)

    # All ranks fit the loss to the same samples, even if they have none.
    example = next(filter(None, ranks.gather(own_example)), None)
    if example is None:
        raise InputError("X has no samples")

    with ranks.validating() as same:
        loss = fitted_loss(loss, example.mapped(xp.asarray))
        # A mean gets its scale below, once the samples of all ranks are counted.
        model = Model(source, structure, loss, scale=1, work_entries=work_entries(xp, memory_budget))

        model.loss.check_outputs((len(X), *structure.output_shape))
        weights = checked_weights(sample_weights, len(X), xp)
        data, count = _held_and_counted(Batch(X, y, weights), model, memory_budget, for_draws)
        if needs_checks:
            require_factors_on_samples(source, structure, data)
        if ranks.size > 1:
            same.update(_all_but_the_samples(model, data, reduction))

    sample_count = _sample_count(data, ranks)
    model = model.reduced(reduction, ranks.total(count), sample_count)
    objective = Objective(model, data, sample_count, ranks, memory_budget)
    if checks_outputs:
        objective.check_outputs()
    return objective


def on_other_samples(
    objective: Objective,
    X: Any,
    y: Any,
    loss: Loss,
    comm: Any,
    memory_budget: int,
    checks_outputs: bool = True,
) -> Objective:
    """Return the mean loss of the objective's model on other samples. Collective."""
    source = objective.model.source
    if not objective.is_of_module:
        return make_objective(
            source.model, X, y, loss, comm=comm, memory_budget=memory_budget, checks_outputs=checks_outputs
        )
    from gnopt.sources.pytorch.objective import module_objective  # It imports PyTorch.

    # It keeps no graphs, since the objective's own may take much of the memory already.
    no_weights = partial(checked_weights, None)
    return module_objective(source, X, y, loss, "mean", no_weights, communicator(comm), 0, checks_outputs)


def is_module(model: Any) -> bool:
    """Return whether this is a PyTorch module. It is not if PyTorch has not been imported."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def is_loss(value: Any) -> bool:
    """Return whether an argument is a loss, and so cannot be data."""
    return isinstance(value, str | Loss) or (callable(value) and not hasattr(value, "shape"))


def targets_and_loss(y: Any, loss: Any) -> tuple[Any, Any]:
    """Return y and the loss. Data that hold their targets need no y, so the loss may stand in its place."""
    if not is_loss(y):
        return y, loss
    if loss != "squared":
        raise InputError(f"y must be the targets or None, not {y!r}, since the loss is given too")
    return None, y


def data_and_targets(samples: Any) -> tuple[Any, Any]:
    """Return X and y from such a pair, or from a module's data that hold their targets, whose y is None."""
    if isinstance(samples, tuple | list) and len(samples) == 2 and not _is_batch(samples[1]):
        return samples[0], samples[1]
    return samples, None


def _is_batch(value: Any) -> bool:
    """Targets are an array or a list of numbers, but a batch is a dict, or a sequence of whole arrays."""
    if isinstance(value, tuple | list) and value:
        return isinstance(value[0], Mapping) or bool(getattr(value[0], "shape", ()))
    return isinstance(value, Mapping)


def _checked_inputs(X: Any, net: Any) -> Array:
    require_inputs_only(X, net.sample_shape if isinstance(net, Network) else None)
    inputs = real_array(X, "X")
    if inputs.ndim < 2:
        raise InputError(f"X has shape {inputs.shape}, but needs a row for each sample: (samples, features)")
    return inputs


def _as_source(net: Any, X: Array) -> Source:
    """Return the model as a source with parameters of its own, on the GPU if they or X are there."""
    if (
        not isinstance(net, Network | Source)
        or isinstance(net.parameters, Tracer)
        or not np.size(net.parameters)
    ):
        raise InputError(
            "net must be a gnopt.nn network with parameters that are not traced, a PyTorch module or a "
            f"gnopt.Source, not {net!r}"
        )
    parameters = finite_array(net.parameters, "the parameters")
    if parameters.ndim != 1:
        raise InputError(f"a source's parameters must be a flat vector, not of shape {parameters.shape}")
    own = read_only(namespace(parameters, X).array(parameters, working_dtype(parameters.dtype)))
    snapshot_of_model = net.with_parameters(own)
    if isinstance(snapshot_of_model, Network):
        return NetworkSource(snapshot_of_model, X.shape[1:])
    return snapshot_of_model


def _example(source: Source, X: Array, y: Any) -> Example | None:
    """Return the outputs and the targets of the first samples, on the host, if there are any."""
    if not len(X):
        return None
    parameters = source.parameters
    with np.errstate(all="ignore"):
        inputs = namespace(parameters).array(X[:EXAMINED_SAMPLES], parameters.dtype)
        outputs = source.outputs(read_only(inputs))
    targets = None if y is None else np.atleast_1d(real_array(y, "y"))[:EXAMINED_SAMPLES]
    return Example(outputs, targets).mapped(to_host)


def _held_and_counted(
    given: Batch, model: Model, memory_budget: int, for_draws: bool
) -> tuple[Batches, float]:
    """Return the samples with checked targets, and what they add to a mean's count."""

    def output_shape(batch: Batch) -> tuple[int, ...]:
        return (len(batch), *model.structure.output_shape)

    def checked(batch: Batch) -> Batch:
        return replace(batch, targets=targets_for(model.loss, batch.targets, output_shape(batch), model.xp))

    def count(batch: Batch) -> float:
        return model.loss.count(output_shape(batch), batch.targets)

    # Targets in a file may be as large as the inputs, so they too are checked a batch at a time.
    if memmap_behind(given.targets) is not None and given.arrays[1].shape[:1] == (len(given),):
        data = held(given, model, memory_budget, checked, for_draws)
        return data, sum(map(count, data))
    samples = checked(given)
    return held(samples, model, memory_budget, for_draws=for_draws), count(samples)


def checked_weights(sample_weights: Any, count: int, xp: Any) -> Array | None:
    if sample_weights is None:
        return None
    weights = placed(finite_array(sample_weights, "sample_weights"), xp, "sample_weights").astype(float)
    if weights.shape != (count,):
        raise InputError(f"sample_weights has shape {weights.shape}, but there are {count:,} samples")
    if (weights < 0).any():
        place = int(weights.argmin())
        raise InputError(f"sample_weights[{place}] is {float(weights[place])}; none may be negative")
    return weights


def _all_but_the_samples(model: Model, data: Batches, reduction: str) -> dict[str, Any]:
    """Return what every rank must have alike, by the names that a refusal uses."""
    has_weights = data.empty.weights is not None
    has_targets = data.empty.targets is not None
    return {
        "weights": model.parameters,
        "layers": model.source.identity(model.structure.sample_shape)["architecture"],
        "losses": (model.loss.identity(), reduction, has_weights, has_targets),
    }


def _sample_count(data: Batches, ranks: Communicator) -> int:
    """Return the number of samples on all ranks, if the ranks have different ones."""
    counts = ranks.gather(data.sample_count)
    if ranks.size > 1 and len(set(counts)) == 1:
        # Sums are far cheaper than hashes, and nearly always tell the ranks apart.
        totals = ranks.gather(sum(float(batch.inputs.sum(dtype=float)) for batch in data))
        if np.allclose(totals, totals[0]) and len(set(ranks.gather(data.identity()))) == 1:
            raise InputError(
                "every rank passed the same samples; with comm=, each rank passes only its own share"
            )
    return sum(counts)
