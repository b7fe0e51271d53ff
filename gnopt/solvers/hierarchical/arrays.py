"""A factorised hierarchy as a few arrays for each level, which do not show how ranks or stacks divided it."""

from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, is_device
from gnopt.matrices.base import Matrix
from gnopt.solvers.cholesky import Cholesky
from gnopt.solvers.hierarchical.owners import subtree_owners
from gnopt.solvers.hierarchical.tree import Level, Node, Split, Stack, Tree, stacked
from gnopt.solvers.packed_cholesky import CholeskyState
from gnopt.solvers.saved.archive import Archive, Arrays, Shape, by_blocks


class Factored(NamedTuple):
    """What eliminating a stack adds to it: the gains E, and the factors of D, which still hold S."""

    gain: Array
    factor: Cholesky


def _block_shapes(nodes: list[Node], is_interpolated: bool) -> dict[str, list[Shape]]:
    """Return, by the name of each array of a level, the shape of each node's block in it."""
    sizes = [(len(node.rest), len(node.skeleton)) for node in nodes]
    shapes: dict[str, list[Shape]] = {
        "regressions": [(rest, rank) for rest, rank in sizes],
        "gains": [(rank, rest) for rest, rank in sizes],
        "factors": [(rest, rest) for rest, _ in sizes],
        "diagonals": [(rest,) for rest, _ in sizes],
        "scales": [(1,) for _ in sizes],
    }
    if is_interpolated:
        shapes["covariances"] = shapes["gains"]
    return shapes


# Saving


def hierarchy_to_arrays(tree: Tree, factored: list[list[Factored | None]]) -> Arrays:
    """Return the arrays of a tree. ``factored`` follows its stacks, with None for one that has no rest."""
    arrays: Arrays = {
        "levels": len(tree.levels),
        "zeros": tree.zeros,
        "scale": tree.scale,
        "entries": float(tree.entries),
        "interpolated": int(tree.is_interpolated),
    }
    for height, (level, of_level) in enumerate(zip(tree.levels, factored, strict=True)):
        named = _level_to_arrays(level, of_level, tree.is_interpolated)
        arrays |= {f"{height}/{name}": array for name, array in named.items()}
    return arrays


def _level_to_arrays(level: Level, factored: list[Factored | None], is_interpolated: bool) -> Arrays:
    nodes = level.nodes
    shapes = _block_shapes(nodes, is_interpolated)
    own: dict[str, dict[int, Array]] = {name: {} for name in shapes}
    for stack, parts in zip(level.stacks, factored, strict=True):
        if parts is None:  # Its blocks are empty, and its scale is never used.
            continue
        state = parts.factor.state
        stacks = {
            "regressions": stack.regression,
            "gains": parts.gain,
            "factors": state.packed,
            "diagonals": state.diagonal_of_s,
            "scales": np.array([stack.scale]) if np.ndim(stack.scale) == 0 else stack.scale,
        }
        if is_interpolated:  # The root has no skeleton, and so its covariance is as empty as its gain.
            stacks["covariances"] = parts.gain if stack.covariance is None else stack.covariance
        for name, blocks in stacks.items():
            for place, number in enumerate(stack.numbers):
                own[name][number] = _unpadded(blocks, place, shapes[name][number])

    arrays: Arrays = {
        "sizes": np.array([(len(node.skeleton), len(node.rest)) for node in nodes]),
        "orders": np.concatenate([node.order for node in nodes]),
        "indices": np.concatenate([part for node in nodes for part in (node.skeleton, node.rest)]),
    }
    return arrays | {name: by_blocks(own[name], shapes[name]) for name in shapes}


def _unpadded(blocks: Any, place: int, shape: Shape) -> Array:
    """Return a view of one node's block in a stack's array."""
    if blocks.ndim == len(shape):  # On the host, a stack is one node.
        return blocks
    return blocks[(place, *map(slice, shape))]


# Loading


def hierarchy_from_arrays(archive: Archive, K: Matrix) -> tuple[Tree, list[list[Factored | None]]]:
    """Return what ``hierarchy_to_arrays`` was given, with the nodes divided between K's ranks."""
    order = K.shape[0]
    levels = []
    factored = []
    is_interpolated = bool(archive.count("interpolated"))
    nodes = [_read_nodes(archive, height, order) for height in range(archive.count("levels"))]
    owners = subtree_owners([[node.work for node in of_level] for of_level in nodes], K.comm.size)
    for height in range(len(nodes)):
        level, of_level = _read_level(archive, height, K, nodes[height], owners[height], is_interpolated)
        levels.append(level)
        factored.append(of_level)
    zeros = archive.indices("zeros", (None,), order)
    entries = int(archive.number("entries"))
    return Tree(levels, zeros, archive.number("scale"), entries, is_interpolated), factored


def _read_nodes(archive: Archive, height: int, order: int) -> list[Node]:
    sizes = archive.indices(f"{height}/sizes", (None, 2), order + 1)
    shape = (int(sizes.sum()),)
    orders = archive.indices(f"{height}/orders", shape, order)
    indices = archive.indices(f"{height}/indices", shape, order)
    nodes = []
    start = 0
    for rank, rest in sizes.tolist():
        middle = start + rank
        stop = middle + rest
        nodes.append(Node(orders[start:stop], indices[start:middle], indices[middle:stop]))
        start = stop
    return nodes


def _read_level(
    archive: Archive, height: int, K: Matrix, nodes: list[Node], owners: list[int], is_interpolated: bool
) -> tuple[Level, list[Factored | None]]:
    mine = {number for number, owner in enumerate(owners) if owner == K.comm.rank}
    own = {}
    for name, shapes in _block_shapes(nodes, is_interpolated).items():
        own[name] = archive.blocks(f"{height}/{name}", shapes, mine)

    splits = {}
    for number, regression in own["regressions"].items():
        scale = float(own["scales"][number][0])
        covariance = own["covariances"][number] if is_interpolated else None
        splits[number] = Split(nodes[number], regression, own["factors"][number], scale, covariance)

    stacks = []
    factored: list[Factored | None] = []
    for stack, packed in stacked(splits, K.shape[0], K.xp):
        stacks.append(stack)
        rest, rank = stack.regression.shape[-2:]
        if rest == 0:
            factored.append(None)
            continue
        gain = _of_stack(own["gains"], stack, (rank, rest), 0, K.xp)
        # The padding of S must stay definite at any later damping.
        diagonal = _of_stack(own["diagonals"], stack, (rest,), 1, K.xp)
        factored.append(Factored(gain, Cholesky.restored(CholeskyState(packed, diagonal, stack.scale))))
    return Level(nodes, owners, stacks), factored


def _of_stack(blocks: dict[int, Array], stack: Stack, shape: Shape, padding: float, xp: Any) -> Array:
    """Return the blocks of the stack's nodes as one array. On a device they are padded to this shape."""
    if not is_device(xp):
        return blocks[stack.numbers[0]]
    padded = np.full((len(stack.numbers), *shape), padding, float)
    for place, number in enumerate(stack.numbers):
        _unpadded(padded, place, blocks[number].shape)[...] = blocks[number]
    return xp.asarray(padded)
