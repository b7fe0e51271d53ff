"""Making K, and its products, for models."""

import torch
from curvlinops import GGNLinearOperator, hutchinson_trace
from torch.nn import functional

from scores.contest import Contest, require_at_most, require_close
from scores.models import ALL_MODELS, MAIN_MODELS, classifier
from scores.plain import flat
from scores.rows import row

COLUMNS = 8


@row("making K and a first K·v", ALL_MODELS)
def first_product(case):
    model = classifier(case)
    v = case.normal("v", model.size)
    tensor = torch.from_numpy(v)
    peers = {
        "PyTorch, kept graphs": lambda: model.graphs().product(tensor),
        "curvlinops": lambda: model.curvlinops(GGNLinearOperator) @ tensor,
    }
    return Contest(lambda: model.matrix() @ v, peers, note=model.note)


@row("K·v", ALL_MODELS)
def product(case):
    """curvlinops is left out: it does the work of the kept graphs, and a forward and a reverse pass more."""
    model = classifier(case)
    K = model.matrix()
    graphs = model.graphs()
    v = case.normal("v", model.size)
    tensor = torch.from_numpy(v)
    return Contest(lambda: K @ v, {"PyTorch, kept graphs": lambda: graphs.product(tensor)}, note=model.note)


@row(f"K·V of {COLUMNS} columns", MAIN_MODELS)
def products(case):
    model = classifier(case)
    K = model.matrix()
    graphs = model.graphs()
    V = case.normal("V", model.size, COLUMNS)
    rows = torch.from_numpy(V.T.copy())
    peers = {
        "PyTorch, kept graphs, batched": lambda: graphs.product(rows).T,
        "PyTorch, kept graphs": lambda: torch.stack([graphs.product(v) for v in rows], 1),
    }
    return Contest(lambda: K @ V, peers, note=model.note)


@row("the gradient", MAIN_MODELS[:2])
def gradient(case):
    model = classifier(case)
    K = model.matrix()

    def backward():
        loss = functional.cross_entropy(model.module(model.inputs), model.labels)
        return flat(torch.autograd.grad(loss, list(model.module.parameters())))

    return Contest(lambda: K.gradient(model.y), {"PyTorch": backward}, require_close, model.note)


@row(f"a trace from {COLUMNS} probes", MAIN_MODELS[:2])
def estimated_trace(case):
    model = classifier(case, is_iterated=True)
    K = model.matrix()
    operator = model.curvlinops(GGNLinearOperator)

    def check(own, peer):
        require_at_most(abs(own - float(peer)), 10 * own.error, "the difference")

    peers = {"curvlinops": lambda: hutchinson_trace(operator, COLUMNS)}
    return Contest(lambda: K.trace(probes=COLUMNS), peers, check, model.note)
