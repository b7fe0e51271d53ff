"""The table of NumPy's functions that can be traced.

A stand-in has the name and the arguments of NumPy's function, less those that it does not support, and
returns the same values. So it has a docstring only where its method needs one.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

from gnopt.autodiff.inside_scipy import TWINS
from gnopt.autodiff.tracer import holds_traced

Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""What stands in for each NumPy function when an argument is traced."""


def implements(*originals: Callable[..., Any]) -> Callable[[Function], Function]:
    """Register a stand-in for NumPy functions."""

    def register(function: Function) -> Function:
        for original in originals:
            FUNCTIONS[original] = function
        return function

    return register


def implements_each(*originals: Callable[..., Any]) -> Callable[[Function], Function]:
    """Register a stand-in that serves several functions, and is given the original as its first argument."""

    def register(function: Function) -> Function:
        for original in originals:
            FUNCTIONS[original] = partial(function, original)
        return function

    return register


def twin(original: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make the public twin of a function of SciPy's that cannot be told of traced values.

    The twin has the same name. It calls the stand-in if an argument is traced, and otherwise SciPy.
    """

    def make(stand_in: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(stand_in)
        def function(*args: Any, **kwargs: Any) -> Any:
            is_traced = holds_traced([*args, *kwargs.values()])
            return (stand_in if is_traced else original)(*args, **kwargs)

        function.__name__ = function.__qualname__ = original.__name__
        function.__module__ = "gnopt.autodiff"  # Where pickle finds it.
        TWINS.add(original.__name__)
        return function

    return make
