"""A translated module: a list of operations that runs on a batch of any size, without PyTorch."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.errors import InputError
from gnopt.nn.pytorch.operations import OPERATIONS


@dataclass(frozen=True)
class Value:
    """The inputs are number 0. The parameters follow, and then each step's result, or one ``part`` of it."""

    number: int
    part: int | None = None


@dataclass(frozen=True)
class _Growing:
    """A size that is linear in the batch's."""

    at_two: int
    slope: int


@dataclass(frozen=True, eq=False)
class _Repeated:
    """A constant, such as a first hidden state, that is the same for every sample."""

    values: Array
    shape: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    arguments: tuple[Any, ...]
    layer: str


@dataclass(frozen=True, eq=False)
class Program:
    steps: list[Step]
    output: Value

    def generalized(self, of_three: "Program") -> "Program":
        """The program for any batch, from this one for a batch of two and another for three."""
        if [step.name for step in self.steps] != [step.name for step in of_three.steps]:
            raise InputError("the module's operations depend on the number of samples in its batch")
        pairs = zip(self.steps, of_three.steps, strict=True)
        return replace(
            self, steps=[replace(a, arguments=_merged(a.arguments, b.arguments, a)) for a, b in pairs]
        )

    def __call__(self, x: Array, *parameters: Array) -> Array:
        values = [x, *parameters]

        def resolved(argument: Any) -> Any:
            match argument:
                case Value(number, None):
                    return values[number]
                case Value(number, int(part)):
                    if part >= len(values[number]):
                        raise InputError("the positions of maxima are not supported")
                    return values[number][part]
                case _Growing(at_two, slope):
                    return at_two + slope * (len(x) - 2)
                case _Repeated(constant, shape):
                    return np.broadcast_to(resolved(constant), resolved(shape))
                case tuple():
                    return tuple(map(resolved, argument))
                case np.ndarray() if argument.dtype.kind == "f":
                    return argument.astype(x.dtype, copy=False)
            return argument

        for step in self.steps:
            try:
                result = OPERATIONS[step.name](*resolved(step.arguments))
            except InputError as error:
                raise InputError(f"in {step.layer}, {step.name}: {error}") from None
            is_wider = getattr(result, "dtype", np.dtype(bool)).kind == "f" and result.dtype != x.dtype
            values.append(result.astype(x.dtype) if is_wider else result)
        return resolved(self.output)


def _merged(two: Any, three: Any, step: Step) -> Any:
    if isinstance(two, tuple) and len(two) == len(three):
        return tuple(_merged(a, b, step) for a, b in zip(two, three, strict=True))
    if isinstance(two, np.ndarray):
        first = tuple(slice(None if a == b else 1) for a, b in zip(two.shape, three.shape, strict=True))
        if (two == two[first]).all() and (three == two[first]).all():
            return (
                two
                if two.shape == three.shape
                else _Repeated(two[first], _merged(two.shape, three.shape, step))
            )
    elif not isinstance(two, tuple) and two == three:
        return two
    elif type(two) is int:
        return _Growing(two, three - two)
    raise InputError(f"in {step.layer}: an argument of {step.name} is random, or depends on the batch")
