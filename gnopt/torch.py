"""The steps of ``train(..., epochs=N)`` for your own PyTorch loop. Importing this imports PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gnopt.checks import positive_number, whole_number
from gnopt.errors import FormatError, InputError
from gnopt.optimize.eigenbasis.descent import Descent

__all__ = ["Optimizer"]

_VERSION = 1
_KEY = "gnopt"
"""A state dict has this entry beside PyTorch's ``state``, which is empty, and ``param_groups``."""


class Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Adam's steps in the eigenbases of each layer's running Kronecker factors, with automatic sizes.

    ``steps`` is how many will be taken, from which the warm-up and the decay follow. Without it there is no
    decay. ``lr`` multiplies the automatic step size. ``weight_decay`` adds ½·weight_decay·‖θ‖² to the loss.
    Both may be set for each parameter group. ``undone`` counts how often the run diverged and was put back.
    """

    def __init__(
        self, params: Any, steps: int | None = None, *, lr: float = 1.0, weight_decay: float = 0.0
    ) -> None:
        self._run = _Run(None if steps is None else whole_number(steps, "steps"), 0, 0, [])
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @property
    def undone(self) -> int:
        return self._run.undone

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. They warm up, and then decay over the steps that remain."""
        for name in ("lr", "weight_decay"):
            positive_number(float(param_group.get(name, self.defaults[name])), name, or_zero=True)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None, *, loss: Any = None) -> Any:
        """Take a step with the parameters' gradients, and return the loss.

        Given the batch's ``loss``, or a ``closure`` that computes it and the gradients, the step is kept
        short enough for the loss to fall, and a rise is undone. Without it, only the gradients are watched.
        """
        if closure is not None:
            if loss is not None or not callable(closure):
                raise InputError("step takes either a function, or the batch's loss as loss=")
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step(None if loss is None else _common_loss(loss))
        return loss

    def _step(self, loss: Any) -> None:
        run = self._run
        parameters = self._parameters()
        groups = [group for group in self.param_groups for _ in group["params"]]
        gradients = []
        for parameter, group in zip(parameters, groups, strict=True):
            gradient = parameter.grad
            if gradient is not None:
                gradient = gradient.to_dense().to(_working_type(parameter))
                decay = group["weight_decay"]
                if decay:
                    gradient = gradient.add(parameter, alpha=decay)
                if decay and loss is not None:
                    loss = loss + decay / 2 * parameter.to(gradient.dtype).square().sum()
            gradients.append(gradient)
        if all(gradient is None for gradient in gradients):
            return

        run.enrol(parameters)
        factors = [float(group["lr"]) for group in groups]
        are_sound = [cohort.step(parameters, gradients, loss, factors) for cohort in run.cohorts]
        run.taken += 1
        run.undone += not all(are_sound)

    def _parameters(self) -> list[Any]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of all that later steps depend on, in tensors and plain Python values."""
        return super().state_dict() | {_KEY: self._saved_run()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from ``state_dict()`` of an optimiser for the same shapes, with its ``steps``."""
        saved = state_dict.get(_KEY)
        if saved is None:
            raise FormatError("this state dict is not that of a gnopt.torch.Optimizer")
        if saved.get("version") != _VERSION:
            raise FormatError(
                f"the state dict has unknown version {saved.get('version')!r}; "
                f"this gnopt reads version {_VERSION}"
            )
        if saved["shapes"] != self._shapes():
            raise InputError("the state dict is that of parameters with other shapes, or in another order")
        super().load_state_dict(state_dict)
        self._run = _Run.restored(saved)

    def _shapes(self) -> list[list[int]]:
        return [list(parameter.shape) for parameter in self._parameters()]

    def _saved_run(self) -> dict[str, Any]:
        return {"version": _VERSION, "shapes": self._shapes()} | self._run.saved()

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle gets cohorts that will attach themselves to its own parameters."""
        return super().__getstate__() | {"_run": _Run.restored(self._run.saved())}


class _Cohort:
    """The parameters, by ``numbers``, that began training at one time with so many ``steps`` to go.

    Its ``Descent`` is made at the first step, and again whenever the parameters have moved in memory, from
    the ``state`` so far.
    """

    def __init__(self, numbers: list[int], steps: int | None, state: dict[str, Any] | None = None) -> None:
        self.numbers = numbers
        self._steps = steps
        self._state = state
        self._descent: Descent | None = None
        self._addresses: list[int] = []

    def step(self, parameters: list[Any], gradients: list[Any], loss: Any, factors: list[float]) -> bool:
        """Return whether the step was sound. The lists are those of all the optimiser's parameters."""
        addresses = [parameters[number].data_ptr() for number in self.numbers]
        if self._descent is None or addresses != self._addresses:
            self._descent = self._attached(parameters)
            self._addresses = addresses
        own_gradients = [gradients[number] for number in self.numbers]
        return self._descent.step(own_gradients, loss, [factors[number] for number in self.numbers])

    def _attached(self, parameters: list[Any]) -> Descent:
        descent = Descent([parameters[number].detach() for number in self.numbers], self._steps)
        state = self._current_state()
        if state is not None:
            descent.load_state(state)
        self._state = None
        return descent

    def _current_state(self) -> dict[str, Any] | None:
        if self._descent is None:
            return self._state
        return {name: torch.from_numpy(array) for name, array in self._descent.state().items()}

    def saved(self) -> dict[str, Any]:
        return {"numbers": list(self.numbers), "steps": self._steps, "state": self._current_state()}


@dataclass
class _Run:
    """``taken`` of the ``steps`` are done, and ``undone`` of those had diverged."""

    steps: int | None
    taken: int
    undone: int
    cohorts: list[_Cohort]

    def enrol(self, parameters: list[Any]) -> None:
        """Make a cohort of the trainable parameters that are in none: at first all, later new ones."""
        enrolled = {number for cohort in self.cohorts for number in cohort.numbers}
        trainable = [number for number, parameter in enumerate(parameters) if parameter.requires_grad]
        new = [number for number in trainable if number not in enrolled]
        if not all(parameters[number].is_floating_point() for number in new):
            raise InputError("the parameters must be real")
        if len({parameters[number].device for number in new}) > 1:
            raise InputError("the parameters must all be on one device; use an optimiser for each")
        if new:
            steps_left = None if self.steps is None else max(self.steps - self.taken, 1)
            self.cohorts.append(_Cohort(new, steps_left))

    def saved(self) -> dict[str, Any]:
        return vars(self) | {"cohorts": [cohort.saved() for cohort in self.cohorts]}

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> "_Run":
        cohorts = [_Cohort(**cohort) for cohort in saved["cohorts"]]
        return cls(saved["steps"], saved["taken"], saved["undone"], cohorts)


def _working_type(parameter: Any) -> Any:
    return torch.promote_types(parameter.dtype, torch.float32)


def _common_loss(loss: Any) -> Any:
    """Return the loss as a scalar, averaged over PyTorch's processes, whose steps must have the same size."""
    value = loss.detach() if isinstance(loss, torch.Tensor) else torch.tensor(loss, dtype=torch.float64)
    if value.numel() != 1:
        raise InputError(f"the loss must be one number, but has shape {tuple(value.shape)}")
    value = value.reshape(()).to(_working_type(value))
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        value = value / torch.distributed.get_world_size()
        torch.distributed.all_reduce(value)
    return value
