"""How much each index of a level counts in the error of the whole model.

An index of a skeleton stands for many of K's, through the product U of the regressions below it. So its row
and its column count with the weight (UᵀU)ᵢᵢ in the square of the Frobenius norm.
"""

import numpy as np

from gnopt.backend import Array
from gnopt.parallel import Communicator
from gnopt.solvers.hierarchical.front import for_each_node
from gnopt.solvers.hierarchical.owners import to_parents
from gnopt.solvers.hierarchical.tree import Split

_NEGLIGIBLE_REGRESSION = 1e-6
"""Products of smaller coefficients would be subnormal in float32, and those are slow."""


class Weights:
    """``of_index`` has the weights at the current level, which starts as that of the leaves."""

    def __init__(self, order: int, comm: Communicator) -> None:
        self.of_index = np.ones(order)
        self._comm = comm
        self._grams: dict[int, list[Array]] = {}  # UᵀU for the children of this rank's nodes.

    def move_up(self, splits: dict[int, Split], owners_of_parents: list[int]) -> None:
        """Carry the weights to the next level, given the splits of all of this rank's nodes. Collective."""
        grams = for_each_node(self._comm, lambda k: _carried_gram(self._grams.get(k), splits[k]), splits)
        own_weights = {k: (splits[k].node.skeleton, gram.diagonal()) for k, gram in grams.items()}
        for skeleton, weights in self._comm.merge(own_weights).values():
            self.of_index[skeleton] = weights
        self._grams = to_parents(self._comm, grams, owners_of_parents)


def _carried_gram(of_children: list[Array] | None, split: Split) -> Array:
    """Return Vᵀ·G·V, where V = [I; T] gives the node's indices from its skeleton.

    G = UᵀU is block diagonal, with a block for each child, and is the identity at a leaf. It only sets
    weights, so float32 does.
    """
    order = split.node.order
    rank = len(split.node.skeleton)
    V = np.zeros((len(order), rank), np.float32)
    V[order[:rank], np.arange(rank)] = 1
    V[order[rank:]] = split.regression
    V[abs(V) < _NEGLIGIBLE_REGRESSION] = 0
    if of_children is None:
        return V.T @ V
    parts = np.split(V, [len(of_children[0])])
    return V.T @ np.vstack([gram @ part for gram, part in zip(of_children, parts, strict=False)])
