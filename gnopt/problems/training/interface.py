"""``train``: its arguments, and the choice between the two ways of training."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gnopt.checks import positive_number, whole_number
from gnopt.device import limited_by
from gnopt.errors import InputError
from gnopt.losses import Loss
from gnopt.models import data_and_targets, is_module, targets_and_loss
from gnopt.nn.network import Network
from gnopt.optimize.levenberg_marquardt import Iteration
from gnopt.parallel import communicator
from gnopt.problems.training.epochs import train_by_epochs
from gnopt.problems.training.full_steps import train_by_full_steps
from gnopt.problems.training.request import Request, Run
from gnopt.solvers.base import Method
from gnopt.storage import PathLike

_DEFAULT_TOL = 1e-8


@limited_by("memory_budget or batch_size")
def train(
    net: Any,
    X: Any,
    y: Any = None,
    loss: str | Loss = "squared",
    *,
    epochs: float | None = None,
    finish: int = 0,
    rate: float = 1.0,
    max_iterations: int = 200,
    weight_decay: float = 0.0,
    sample_weights: Any = None,
    batch_size: int | None = None,
    validation: Any = None,
    checkpoint: PathLike | None = None,
    callback: Callable[[Any, Iteration], Any] | None = None,
    interrupt: Callable[[], Any] | None = None,
    method: str | Method = "auto",
    tol: float = _DEFAULT_TOL,
    comm: Any = None,
    memory_budget: int | None = None,
    seed: int = 0,
) -> Run:
    """Minimise the mean ``loss`` of ``net`` on (X, y), plus ½·weight_decay·‖θ‖², from its parameters.

    ``net`` and ``loss`` are as for ``gauss_newton``. The result holds a trained copy of ``net``.
    A module's data may hold their targets, and then y is left out.

    Without ``epochs``, it takes up to ``max_iterations`` Levenberg-Marquardt steps on all the samples.
    ``batch_size`` takes each step's curvature from that many samples, and ``method`` is as for ``solve``.
    ``tol`` bounds the gradient's size without units, and the share of the loss that a full step may still
    promise, at a point that is called converged. Rounding or a kink can end the run before that.

    With ``epochs``, any positive number, it passes over the samples that often in mini-batches of
    ``batch_size``, whatever ``max_iterations`` is. ``rate`` multiplies the automatic step size. Up to
    ``finish`` Levenberg-Marquardt steps follow. The history has the start, each epoch, and each such step.
    The true ``loss`` takes a pass at the end. After less than an epoch, that may wait until it is read.

    ``sample_weights`` multiply the samples' losses before the mean is taken.
    ``validation=(X, y)``, or a module's data with their targets, records the mean loss on other data.
    ``checkpoint`` is a file that is written with each entry of the history, and each minute of an epoch. The
    same call resumes from it.
    ``callback(network, iteration)`` sees each entry of the history, and stops the run by returning True.
    ``interrupt()`` can do so within an epoch too. The run then ends without a last pass, and its loss is NaN.
    With ``comm``, each rank passes its own samples.
    """
    y, loss = targets_and_loss(y, loss)
    if y is None and not is_module(net):
        raise InputError("training needs the targets y")
    ranks = communicator(comm)
    with ranks.validating() as same:
        request = Request(
            net,
            X,
            y,
            loss,
            epochs=None if epochs is None else _checked_epochs(epochs),
            finish=whole_number(finish, "finish", 0),
            rate=positive_number(rate, "rate"),
            max_iterations=whole_number(max_iterations, "max_iterations", 0),
            weight_decay=positive_number(weight_decay, "weight_decay", or_zero=True),
            sample_weights=sample_weights,
            batch_size=None if batch_size is None else whole_number(batch_size, "batch_size"),
            validation=_checked_validation(validation, net),
            checkpoint=_checked_checkpoint(checkpoint, net),
            callback=callback,
            interrupt=interrupt,
            method=method,
            tol=positive_number(tol, "tol"),
            comm=ranks,
            memory_budget=memory_budget,
            seed=whole_number(seed, "seed", 0),
        )
        _require_meaningful(request)
        same["settings"] = _shared_settings(request)
    if request.epochs is None:
        return train_by_full_steps(request)
    return train_by_epochs(request)


def _checked_epochs(epochs: Any) -> float:
    if isinstance(epochs, bool):
        raise InputError(f"epochs must be a number of passes over the samples, not {epochs}")
    return positive_number(epochs, "epochs")


def _checked_validation(validation: Any, net: Any) -> tuple[Any, Any] | None:
    if validation is None:
        return None
    if is_module(net):
        return data_and_targets(validation)
    if not (isinstance(validation, tuple | list) and len(validation) == 2):
        raise InputError("validation must be a pair (X, y)")
    return validation[0], validation[1]


def _checked_checkpoint(checkpoint: PathLike | None, net: Any) -> Path | None:
    if checkpoint is None:
        return None
    if not (isinstance(net, Network) or is_module(net)):
        raise InputError("a checkpoint is for a gnopt network or a PyTorch module, not for a Source")
    return Path(checkpoint)


def _require_meaningful(request: Request) -> None:
    """Refuse the options that the chosen way of training would ignore."""
    for name, function in (("callback", request.callback), ("interrupt", request.interrupt)):
        if function is not None and not callable(function):
            raise InputError(f"{name} must be a function, not {function!r}")
    if request.epochs is None:
        if request.finish:
            raise InputError("finish counts the steps that follow the epochs; give epochs, or max_iterations")
        if request.rate != 1:
            raise InputError("rate scales the mini-batch steps, so it needs epochs")
    elif not request.finish and (request.method != "auto" or request.tol != _DEFAULT_TOL):
        name = "tol" if request.method == "auto" else "method"
        raise InputError(f"{name} is for Levenberg-Marquardt steps; with epochs, give finish or leave it out")


def _shared_settings(request: Request) -> tuple[Any, ...]:
    """Return what must be the same on every rank."""
    length = (request.epochs, request.finish, request.max_iterations, request.tol)
    steps = (request.rate, request.weight_decay, request.batch_size, request.seed)
    return (*length, *steps, request.validation is None, str(request.checkpoint))
