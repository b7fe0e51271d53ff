"""Entries, blocks, the diagonal and the trace of a model's K."""

import copy

import torch
from backpack import backpack, extend
from backpack.extensions import DiagGGNExact

from scores.contest import TOLERANCES, Contest, Part, require_at_most
from scores.models import ALL_MODELS, MAIN_MODELS, classifier
from scores.plain import flat, weighted_rows
from scores.rows import row

BLOCK_SIDES = {"small": 32, "large": 256}

PEER_COLUMNS = 2
"""A peer's block is a product for each column, and is timed on this many."""


def unit_vector(model, index):
    v = torch.zeros(model.size, dtype=next(model.module.parameters()).dtype)
    v[index] = 1
    return v


def entry_check(case, K):
    """An entry may be zero, so its error is judged by the typical size of the diagonal."""
    limit = TOLERANCES[case.dtype] * float(K.trace(probes=2)) / K.shape[0]

    def check(own, peer):
        if own.ndim == 2:
            own = own[:, : peer.shape[1]]
        require_at_most(abs(own - peer.numpy()).max(), limit, "the difference")

    return check


@row("one entry", ALL_MODELS)
def entry(case):
    model = classifier(case)
    K = model.matrix()
    graphs = model.graphs()
    i, j = case.generator("entry").integers(model.size, size=2).tolist()
    peers = {"PyTorch, kept graphs": lambda: graphs.product(unit_vector(model, j))[i]}
    return Contest(lambda: K[i, j], peers, entry_check(case, K), model.note)


@row("making K and a block", ALL_MODELS)
def block(case):
    model = classifier(case)
    graphs = model.graphs()
    side = BLOCK_SIDES[case.size]
    rows, cols = case.generator("block").choice(model.size, (2, side), replace=False)

    def by_products():
        return torch.stack([graphs.product(unit_vector(model, j))[rows] for j in cols[:PEER_COLUMNS]], 1)

    def by_rows():
        A = weighted_rows(model.module, model.inputs)
        return A[:, rows].T @ A[:, cols] / len(model.X)

    peers = {"PyTorch, kept graphs": Part(by_products, PEER_COLUMNS / side)}
    if case.size == "small":  # A large A takes gigabytes.
        peers["torch.func"] = by_rows
    check = entry_check(case, model.matrix())
    return Contest(lambda: model.matrix().block(rows, cols), peers, check, model.note)


def diagonal_peers(case, model):
    if case.variant.startswith("transformer"):  # BackPACK knows only some layers.
        return {
            "torch.func": lambda: weighted_rows(model.module, model.inputs).square().sum(0) / len(model.X)
        }
    module = extend(copy.deepcopy(model.module))
    loss = extend(torch.nn.CrossEntropyLoss())

    def by_backpack():
        with backpack(DiagGGNExact()):
            loss(module(model.inputs), model.labels).backward()
        return flat(weight.diag_ggn_exact for weight in module.parameters())

    return {"BackPACK": by_backpack}


@row("making K and its diagonal", (*MAIN_MODELS, "transformer module"))
def diagonal(case):
    """The exact trace is the sum of this."""
    model = classifier(case)
    return Contest(lambda: model.matrix().diagonal(), diagonal_peers(case, model), note=model.note)
