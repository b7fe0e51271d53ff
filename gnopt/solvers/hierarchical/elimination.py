"""Factorise the tree's model plus λI as M⁻¹·D·M⁻ᵀ, with M a product of unit triangular steps.

λI is noise on the leaves. In a node whose noise has covariance N, the variable x_r − T·x_s has covariance
D = S + N_rr − T·N_sr − N_rs·Tᵀ + T·N_ss·Tᵀ, and meets the rest of the tree only through its covariance
C = N_sr − N_ss·Tᵀ with the skeleton's noise. Eliminating it, with the gain E = C·D⁻¹, leaves the skeleton
the noise N_ss − E·Cᵀ. Where T is an interpolation, K has a covariance of its own to add to C.

So each node's step of M is x_r ← x_r − T·x_s and then x_s ← x_s − E·x_r, and M takes them from the leaves up.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.checks import format_bytes
from gnopt.errors import InputError
from gnopt.matrices.absent import AbsentMatrix
from gnopt.matrices.base import Matrix
from gnopt.solvers.approximation import Approximation, Settings, first_nonzero, gaussian
from gnopt.solvers.base import Method, checked_build
from gnopt.solvers.cholesky import Cholesky
from gnopt.solvers.hierarchical.arrays import Factored, hierarchy_from_arrays, hierarchy_to_arrays
from gnopt.solvers.hierarchical.owners import by_parent, tiers_of, to_parents
from gnopt.solvers.hierarchical.sweeps import Sweeps
from gnopt.solvers.hierarchical.tree import Level, Node, Stack, Tree
from gnopt.solvers.packed_cholesky import IndefiniteError
from gnopt.solvers.saved.archive import Archive, Arrays
from gnopt.threads import threaded_map


class _Elimination(NamedTuple):
    """A stack's step of M and its block of D. ``factor`` is D's, and still holds S."""

    skeleton: Array
    rest: Array
    regression: Array
    gain: Array
    factor: Cholesky


class Hierarchical(Approximation):
    """Printing it gives a summary by level. ``entries`` counts the entries of K in the blocks it read.

    ``schur_complements`` has each stack's S, level by level: an array, which is taken over, or what its
    elimination gave at another damping, which holds it. ``settings`` are those to build it again with. A
    file does not keep them.
    """

    is_divided = True
    settings: Settings | None = None

    def __init__(
        self,
        K: Matrix,
        damping: float,
        built_by: Method,
        tree: Tree,
        schur_complements: Sequence[Sequence[Array | Factored | None]],
    ) -> None:
        super().__init__(K, damping, built_by)
        factored = []
        of_children = None
        for tier in tiers_of([level.owners for level in tree.levels]):
            with K.comm.together():
                for height in tier:
                    factored_level, noises = self._eliminate_level(
                        tree.levels[height], schur_complements[height], of_children, tree.is_interpolated
                    )
                    factored.append(factored_level)
                    of_children = by_parent(noises)
            if tier.stop < len(tree.levels):
                of_children = to_parents(K.comm, noises, tree.levels[tier.stop].owners)
        self._take_over(tree, factored)

    def _take_over(self, tree: Tree, factored: list[list[Factored | None]]) -> None:
        K = self.matrix
        self.entries = tree.entries
        self._tree = tree
        self._factored = factored
        self._zero_columns_entry = first_nonzero(self.damping, tree.scale, 1.0)  # Where K's diagonal is zero.
        self._eliminations: list[list[_Elimination]] = []
        for level, of_level in zip(tree.levels, factored, strict=True):
            self._eliminations.append(
                [
                    _Elimination(stack.skeleton, stack.rest, stack.regression, *parts)
                    for stack, parts in zip(level.stacks, of_level, strict=True)
                    if parts is not None
                ]
            )
        self._sweeps = Sweeps(tree, K.comm)
        self._logdet = self._sum_of_log_pivots() + len(tree.zeros) * math.log(self._zero_columns_entry)

    def _eliminate_level(
        self,
        level: Level,
        schur_complements: Sequence[Array | Factored | None],
        of_children: dict[int, list[Array]] | None,
        is_interpolated: bool,
    ) -> tuple[list[Factored | None], dict[int, Array]]:
        """Return each stack's gain and factor, and the noise that each node leaves on its skeleton.

        ``of_children`` has the noises that each node's children left, or is None at the leaves.
        """
        K = self.matrix

        def eliminate(place: int) -> tuple[Factored | None, Array]:
            stack = level.stacks[place]
            noise = _noise(stack, level.nodes, of_children, self.damping, K.xp)
            factored, noise_left = _eliminated(stack, schur_complements[place], noise)
            # Interpolations are indefinite by their error, not by a rounding. A jitter would multiply it.
            if is_interpolated and factored is not None and K.xp.asarray(factored.factor.jitter).any():
                raise IndefiniteError("the interpolations' error exceeds the least eigenvalue of K + λI")
            return factored, noise_left

        results = threaded_map(eliminate, range(len(level.stacks)), K.xp)
        noises_left = {}
        for stack, (_, noise_left) in zip(level.stacks, results, strict=True):
            noises_left.update(_unstacked(noise_left, stack, level.nodes))
        return [factored for factored, _ in results], noises_left

    def _sum_of_log_pivots(self) -> float:
        K = self.matrix
        own_terms = []
        for eliminations in self._eliminations:
            for node in eliminations:
                is_not_padding = node.rest < K.shape[0]
                own_terms.append(float(K.xp.log(node.factor.pivots())[is_not_padding].sum()))
        return K.comm.total(sum(own_terms))

    # Using it

    def apply(self, vectors: Array) -> Array:
        x = self._working_copy(vectors, self._zero_columns_entry)
        for node in self._own_nodes(self._sweeps.up(x)):  # D·M⁻ᵀ
            x[node.skeleton] += _transposed_times(node.regression, x[node.rest])
            rest = x[node.rest] + _transposed_times(node.gain, x[node.skeleton])
            x[node.rest] = node.factor.product(rest)
        return self._undo_steps(x)

    def apply_inverse(self, vectors: Array) -> Array:
        x = self._working_copy(vectors, 1 / self._zero_columns_entry)
        for node in self._own_nodes(self._sweeps.up(x)):  # D⁻¹·M
            skeleton = x[node.skeleton]
            rest = x[node.rest] - node.regression @ skeleton
            x[node.skeleton] = skeleton - node.gain @ rest
            x[node.rest] = node.factor.solve(rest)
        for node in self._own_nodes(self._sweeps.down(x)):  # Mᵀ
            skeleton = x[node.skeleton]
            rest = x[node.rest] - _transposed_times(node.gain, skeleton)
            x[node.skeleton] = skeleton - _transposed_times(node.regression, rest)
            x[node.rest] = rest
        return self._sweeps.collected(x[:-1])

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        white = gaussian(self.matrix, rng, self.shape[0], count)
        x = self._working_copy(white, math.sqrt(self._zero_columns_entry))
        for node in self._own_nodes(range(len(self._eliminations))):  # A root of D
            x[node.rest] = node.factor.color(x[node.rest])
        return self._undo_steps(x)

    def _undo_steps(self, x: Array) -> Array:
        """Return M⁻¹·x. The working copy x is overwritten."""
        for node in self._own_nodes(self._sweeps.down(x)):
            x[node.skeleton] += node.gain @ x[node.rest]
            x[node.rest] += node.regression @ x[node.skeleton]
        return self._sweeps.collected(x[:-1])

    def _working_copy(self, vectors: Array, factor: float) -> Array:
        """Return a copy with a further row for the padding, and the rows of K's zero columns multiplied."""
        x = self.matrix.xp.zeros((len(vectors) + 1, vectors.shape[1]))
        x[:-1] = vectors
        x[self._tree.zeros] *= factor
        return x

    def _own_nodes(self, heights: Iterable[int]) -> Iterator[_Elimination]:
        for height in heights:
            yield from self._eliminations[height]

    def redamped(self, damping: float) -> Approximation:
        try:
            redamped = Hierarchical(self.matrix, damping, self.built_by, self._tree, self._factored)
        except IndefiniteError:
            if not self._tree.is_interpolated:
                raise
        else:
            redamped.settings = self.settings
            return redamped
        return self._rebuilt(damping)

    def _rebuilt(self, damping: float) -> Approximation:
        """Read K again after all, for a λ that is smaller than the error of the interpolations."""
        K = self.matrix
        if isinstance(K, AbsentMatrix):
            raise InputError(
                f"this approximation is not accurate enough to stay definite at damping {damping:g}; give K "
                "to load_approximation as expect=, so that it can be built again"
            )
        settings = self.settings
        if settings is None:
            settings = Settings(tol=K.comm.decide(max(self.error, K.rounding)))
        return checked_build(self.built_by, K, damping, settings)

    def logdet(self) -> float:
        return self._logdet

    # Saving and loading

    def to_arrays(self) -> Arrays:
        return hierarchy_to_arrays(self._tree, self._factored)

    @classmethod
    def from_arrays(cls, archive: Archive, K: Matrix, damping: float, built_by: Method) -> "Hierarchical":
        P = cls.__new__(cls)  # The constructor would eliminate again.
        Approximation.__init__(P, K, damping, built_by)
        P._take_over(*hierarchy_from_arrays(archive, K))
        return P

    # Describing it

    def ordering(self) -> Indices:
        """Return all the indices, leaf by leaf, and then K's zero columns."""
        leaves = [node for level in self._tree.levels[:1] for node in level.nodes]
        as_they_arrived = [
            np.concatenate([node.skeleton, node.rest])[np.argsort(node.order)] for node in leaves
        ]
        return np.concatenate([*as_they_arrived, self._tree.zeros])

    @property
    def ranks(self) -> list[list[int]]:
        """The size of each node's skeleton, from the leaves up."""
        return [_skeleton_sizes(level) for level in self._tree.levels]

    @property
    def nbytes(self) -> int:
        total = self._tree.zeros.nbytes
        for level, eliminations in zip(self._tree.levels, self._eliminations, strict=True):
            total += sum(node.order.nbytes for node in level.nodes)
            total += sum(stack.nbytes for stack in level.stacks)
            total += sum(node.gain.nbytes + node.factor.nbytes for node in eliminations)
        return total

    def __str__(self) -> str:
        heading = f"{'level':>5} {'nodes':>6} {'indices':>9} {'mean rank':>10} {'max rank':>9} {'memory':>9}"
        lines = [repr(self), heading]
        for height, level in enumerate(self._tree.levels):
            ranks = _skeleton_sizes(level)
            indices = sum(len(node.order) for node in level.nodes)
            memory = format_bytes(8 * sum(node.stored_numbers for node in level.nodes))
            lines.append(
                f"{height:>5} {len(ranks):>6} {indices:>9,} {np.mean(ranks):>10.0f} {max(ranks):>9} "
                f"{memory:>9}"
            )
        share_read = self.entries / self.shape[0] ** 2
        lines.append(f"{len(self._tree.zeros):,} zero columns; read {share_read:.1%} of K's entries")
        return "\n".join(lines)


def _skeleton_sizes(level: Level) -> list[int]:
    return [len(node.skeleton) for node in level.nodes]


def _transposed_times(matrix: Array, vectors: Array) -> Array:
    """Return matrixᵀ·V, as a product that reads the matrix along its rows."""
    return (vectors.mT @ matrix).mT


def _noise(
    stack: Stack, nodes: list[Node], of_children: dict[int, list[Array]] | None, damping: float, xp: Any
) -> Array:
    """Return N for each node of the stack, skeleton first: λI at a leaf, and else what its children left."""
    rest, rank = stack.regression.shape[-2:]
    size = rank + rest
    noises = xp.zeros((len(stack.numbers), size, size))
    if of_children is None:
        noises += damping * xp.eye(size)
    else:
        for noise, number in zip(noises, stack.numbers, strict=True):
            # Where each index went when the node was sorted, and its skeleton padded to the stack's rank.
            own_rank = len(nodes[number].skeleton)
            places = np.argsort(nodes[number].order)
            places[places >= own_rank] += rank - own_rank
            start = 0
            for child_noise in of_children[number]:
                span = xp.asarray(places[start : start + len(child_noise)])
                noise[span[:, None], span] = child_noise
                start += len(child_noise)
    return noises.reshape(*stack.regression.shape[:-2], size, size)


def _eliminated(stack: Stack, S: Array | Factored | None, noise: Array) -> tuple[Factored | None, Array]:
    """Return the stack's gain and factor, or None if it has no rest; and the noise left on its skeletons."""
    T = stack.regression
    rest, rank = T.shape[-2:]
    N_ss = noise[..., :rank, :rank]
    if S is None or rest == 0:
        return None, N_ss
    N_sr = noise[..., :rank, rank:]
    N_rr = noise[..., rank:, rank:]

    C = N_sr - N_ss @ T.mT
    noise_of_error = N_rr - N_sr.mT @ T.mT - T @ C  # D − S
    if stack.covariance is not None:
        C += stack.covariance
    if isinstance(S, Factored):
        factor = S.factor.refactored(noise_of_error)
    else:
        factor = Cholesky(S, noise_of_error, stack.scale)
    whitened = factor.whiten(C.mT)  # Through this, E·Cᵀ is symmetric to the last bit.
    gain = factor.solve_whitened(whitened).mT.copy(order="C")
    return Factored(gain, factor), N_ss - whitened.mT @ whitened


def _unstacked(noises: Array, stack: Stack, nodes: list[Node]) -> dict[int, Array]:
    """Return the noise on each node's skeleton, without the padding."""
    if noises.ndim == 2:
        noises = noises[None]
    by_node = {}
    for number, noise in zip(stack.numbers, noises, strict=True):
        rank = len(nodes[number].skeleton)
        by_node[number] = noise[:rank, :rank]
    return by_node
