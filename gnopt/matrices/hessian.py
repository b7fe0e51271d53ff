"""The exact Hessian of a sum of traced functions. It is symmetric, but need not be semidefinite.

H·v is the derivative of the gradient along v: forward mode over reverse mode, as in Pearlmutter, "Fast exact
multiplication by the Hessian", 1994.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np

from gnopt.autodiff.incidents import trusted
from gnopt.autodiff.linear import LinearMap
from gnopt.autodiff.transforms import grad, verified_linearization
from gnopt.backend import Array, batches, namespace
from gnopt.matrices.base import Costs, Matrix
from gnopt.parallel import Communicator
from gnopt.threads import threaded_map, threaded_sum

_DIRECTIONS_AT_ONCE = 8
"""Each direction has its own copy of a term's intermediate values, so only this many go together."""


class Hessian(Matrix):
    """∇² Σ terms at ``point``, summed over ranks. The first ``kept`` terms are linearised only once.

    ``is_trusted`` says that the terms' traces have been compared with their untraced results already.
    """

    has_entries = False

    def __init__(
        self,
        terms: Sequence[Callable[[Array], Array]],
        point: Array,
        kept: int,
        costs: Costs,
        comm: Communicator | None = None,
        is_trusted: bool = False,
    ) -> None:
        super().__init__(point.size, point.dtype, costs, namespace(point), comm)
        self._terms = terms
        self._point = point
        self._is_trusted = is_trusted
        with self.comm.together():
            self._kept = threaded_map(self._linearized, range(min(kept, len(terms))), self.xp)

    def _product(self, vectors: Array) -> Array:
        def term(number: int) -> Array:
            derivative = self._derivative_of_gradient(number)
            directions = vectors.T.reshape(-1, *self._point.shape)
            runs = batches(len(directions), _DIRECTIONS_AT_ONCE)
            images = [derivative.push_forward(directions[run]) for run in runs]
            return self.xp.concatenate(images).reshape(vectors.T.shape).T

        def own_sum() -> Array:
            return threaded_sum(term, range(len(self._terms)), self.xp.zeros_like(vectors))

        return self.comm.sum_of(own_sum, like=vectors)

    def _derivative_of_gradient(self, number: int) -> LinearMap:
        if number < len(self._kept):
            return self._kept[number]
        return self._linearized(number)

    def _in_float64(self) -> "Hessian":
        return Hessian(
            self._terms,
            self._point.astype(np.float64),
            len(self._kept),
            self.costs,
            self.comm,
            self._is_trusted,
        )

    def _linearized(self, number: int) -> LinearMap:
        with trusted() if self._is_trusted else nullcontext():
            return verified_linearization(grad(self._terms[number]), self._point)[1]
