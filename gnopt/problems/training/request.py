"""What ``train`` was asked for, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from gnopt.optimize.levenberg_marquardt import Iteration, Status
from gnopt.parallel import Communicator
from gnopt.solvers.base import Method

INTERRUPTED = "the run was interrupted"


@dataclass(frozen=True, eq=False)
class Request:
    """The arguments of ``train``. All are checked but the model, the samples, the loss and the method.

    ``validation`` is a pair (X, y), whose y is None if a module's data hold their targets.
    """

    net: Any
    X: Any
    y: Any
    loss: Any
    epochs: float | None
    finish: int
    rate: float
    max_iterations: int
    weight_decay: float
    sample_weights: Any
    batch_size: int | None
    validation: tuple[Any, Any] | None
    checkpoint: Path | None
    callback: Callable[[Any, Iteration], Any] | None
    interrupt: Callable[[], Any] | None
    method: str | Method
    tol: float
    comm: Communicator
    memory_budget: int | None
    seed: int

    def is_interrupted_here(self) -> bool:
        """Return whether ``interrupt`` asks for a stop on this rank."""
        return self.interrupt is not None and bool(self.interrupt())

    def callback_stops(self, model: Callable[[], Any], entry: Iteration) -> bool:
        """Show ``model()`` to the callback, and return whether that asks to stop on any rank. Collective."""
        return self.comm.anywhere(self.callback is not None and bool(self.callback(model(), entry)))


@dataclass(frozen=True, eq=False)
class Run:
    """``network`` is the last model and ``loss`` its objective. ``best_network`` did best in validation."""

    network: Any
    loss: float
    status: Status
    message: str
    best_network: Any = field(repr=False)
    history: list[Iteration] = field(repr=False)

    @property
    def success(self) -> bool:
        return self.status == "converged"


class RunWithDeferredLoss(Run):
    """A run whose ``loss`` is computed when it is first read. Until then it holds on to the samples."""

    @classmethod
    def like(cls, run: Run, objective: Callable[[], float]) -> Run:
        """Return the run with ``objective()`` in place of its loss."""
        deferred = cls(**vars(run))
        vars(deferred)["_objective"] = objective
        del vars(deferred)["loss"]
        return deferred

    @cached_property
    def loss(self) -> float:
        loss: float = vars(self)["_objective"]()
        del vars(self)["_objective"]
        return loss

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, tuple(getattr(self, member.name) for member in fields(self))
