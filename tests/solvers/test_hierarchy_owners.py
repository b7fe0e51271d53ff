"""How a hierarchy's nodes are divided between ranks, and how many reads its landmarks take. No MPI."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr

import gnopt
from gnopt.solvers.hierarchical.distances import LandmarkDistances, distances_for
from gnopt.solvers.hierarchical.owners import renamed, subtree_owners, tiers_of


def level_sizes(leaf_count):
    return [math.ceil(leaf_count / 2**height) for height in range((leaf_count - 1).bit_length() + 1)]


@st.composite
def trees(draw):
    """The works of nodes, which may be zero, differ widely in a level, and grow or shrink upwards."""
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    growth = draw(st.sampled_from([0.3, 1, 2, 4]))
    spread = draw(st.sampled_from([0, 1, 3]))
    sizes = level_sizes(draw(st.integers(1, 300)))
    return [
        (10 * growth**height * rng.lognormal(0, spread, size)).astype(int).tolist()
        for height, size in enumerate(sizes)
    ]


def heights_that_cross(owners):
    return [
        height
        for height in range(len(owners) - 1)
        if any(owner != owners[height + 1][number // 2] for number, owner in enumerate(owners[height]))
    ]


def held(works, owners, rank_count):
    return np.bincount(np.concatenate(owners), np.concatenate(works), rank_count)


@given(trees(), st.integers(1, 40))
def test_few_levels_span_ranks_whatever_the_tree(works, rank_count):
    owners = subtree_owners(works, rank_count)
    assert list(map(len, owners)) == list(map(len, works))
    assert set(np.concatenate(owners)) <= set(range(rank_count))
    crossing = heights_that_cross(owners)
    assert len(crossing) <= 1 + math.ceil(math.log2(rank_count))

    tiers = tiers_of(owners)
    assert [height for tier in tiers for height in tier] == list(range(len(works)))
    assert [tier[-1] for tier in tiers[:-1]] == crossing


@given(st.integers(2, 20), st.integers(16, 200))
def test_like_nodes_are_shared_evenly_on_any_number_of_ranks(rank_count, leaves_per_rank):
    works = [[100] * size for size in level_sizes(rank_count * leaves_per_rank + 1)]
    shares = held(works, subtree_owners(works, rank_count), rank_count)
    assert shares.max() <= 1.15 * shares.mean()


@pytest.mark.parametrize("rank_count", [2, 3, 4, 7])
def test_work_that_lies_in_one_corner_of_the_tree_is_shared_too(rank_count):
    works = [[1000 if 4 * number < size else 1 for number in range(size)] for size in level_sizes(1024)]
    shares = held(works, subtree_owners(works, rank_count), rank_count)
    assert shares.max() <= 1.25 * shares.mean()


@given(trees(), st.permutations(range(5)))
def test_nothing_moves_if_only_the_names_of_the_ranks_differ(works, names):
    works = [[1 + work for work in level] for level in works]
    owners = subtree_owners(works, len(names))
    holders = [[names[owner] for owner in level] for level in owners]
    assert renamed(owners, holders, works, len(names)) == holders


def test_landmarks_are_read_in_batches_and_join_up(rng, monkeypatch):
    x = rng.random((3000, 1))
    K = gnopt.from_entries(
        lambda rows, cols: np.maximum(0, 1 - 200 * cdist(x[rows], x[cols])), len(x), memory_budget=0
    )
    cols = np.arange(16)
    columns = K.block(slice(None), cols)
    reads = []
    block = K.block
    monkeypatch.setattr(K, "block", lambda *sides: reads.append(sides) or block(*sides))
    distances = distances_for(K, np.ones(len(x)), cols, columns)
    assert isinstance(distances, LandmarkDistances)
    assert len(reads) < 60  # It takes over 200 landmarks.

    (lengths,) = distances.between([(np.array([x.argmin()]), np.arange(len(x)))])
    assert spearmanr(lengths[0], x[:, 0]).statistic > 0.999
