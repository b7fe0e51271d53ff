"""Error bars and influence, beside conjugate gradients in PyTorch, in float64."""

import torch
from torch.nn import functional

import gnopt
from scores.contest import Contest, require_close
from scores.models import LOSS, MAIN_MODELS, classifier
from scores.plain import KeptGraphs, conjugate_gradients, jacobian_rows, weighted_rows
from scores.rows import row

DAMPING = 1e-2
TEST_SAMPLES = 2
EACH_SAMPLES = 8


def agree(own, peer):
    require_close(own, peer, 1e-3)


def cholesky_variances(model, inputs, prior):
    A = weighted_rows(model.module, model.inputs)
    factor = torch.linalg.cholesky(A.T @ A + prior * torch.eye(A.shape[1], dtype=A.dtype))
    J = jacobian_rows(model.module, inputs).flatten(0, 1)
    return torch.linalg.solve_triangular(factor, J.T, upper=False).square().sum(0)


@row("error bars", MAIN_MODELS[:2])
def variances(case):
    model = classifier(case, is_iterated=True)
    precise = model.in_float64
    samples = len(model.X)
    prior = DAMPING * samples

    def own():
        posterior = gnopt.laplace(model.given, model.X, model.y, LOSS, prior_precision=prior)
        return posterior.variance(model.X[:TEST_SAMPLES]).ravel()

    def test_rows():
        return jacobian_rows(precise.module, precise.inputs[:TEST_SAMPLES]).flatten(0, 1)

    def by_iterations():
        J = test_rows()
        # A variance's error is of the second order in the residual.
        return (J * conjugate_gradients(precise.graphs().product, J, DAMPING, 1e-3)).sum(1) / samples

    def by_cholesky():
        return cholesky_variances(precise, precise.inputs[:TEST_SAMPLES], prior)

    peers = {"CG on PyTorch's kept graphs": by_iterations}
    if case.size == "small":
        peers["torch.func and Cholesky"] = by_cholesky
    return Contest(own, peers, agree, model.note)


@row("error bars for many inputs", MAIN_MODELS[:2], sizes=["small"])
def many_variances(case):
    model = classifier(case, is_iterated=True)
    precise = model.in_float64
    prior = DAMPING * len(model.X)

    def own():
        options = {"prior_precision": prior, "approximation": "sampled"}
        return gnopt.laplace(model.given, model.X, model.y, LOSS, **options).variance(model.X).ravel()

    def peer():
        return cholesky_variances(precise, precise.inputs, prior)

    return Contest(own, {"torch.func and Cholesky": peer}, agree, model.note)


def mean_errors(graphs):
    return (graphs.probabilities - functional.one_hot(graphs.y, graphs.logits.shape[1])) / len(graphs.y)


@row("influence", MAIN_MODELS[:2])
def influence(case):
    model = classifier(case, is_iterated=True)
    precise = model.in_float64
    test = slice(TEST_SAMPLES)

    def own():
        arrays = (model.X, model.y, model.X[test], model.y[test])
        return gnopt.influence(model.given, *arrays, loss=LOSS, damping=DAMPING)

    def by_iterations():
        tested = KeptGraphs(precise.module, precise.inputs[test], precise.labels[test])
        graphs = precise.graphs()
        direction = conjugate_gradients(graphs.product, tested.pull(mean_errors(tested)), DAMPING, 1e-6)
        return -(graphs.push(direction) * mean_errors(graphs)).sum(1)

    return Contest(own, {"CG on PyTorch's kept graphs": by_iterations}, agree, model.note)


@row("influence on each", MAIN_MODELS[:2])
def influence_on_each(case):
    model = classifier(case, is_iterated=True)
    precise = model.in_float64
    test = slice(EACH_SAMPLES)

    def own():
        arrays = (model.X, model.y, model.X[test], model.y[test])
        return gnopt.influence(model.given, *arrays, loss=LOSS, damping=DAMPING, each=True)

    def by_iterations():
        graphs = precise.graphs()
        columns = []
        for i in range(EACH_SAMPLES):
            tested = KeptGraphs(precise.module, precise.inputs[[i]], precise.labels[[i]])
            direction = conjugate_gradients(graphs.product, tested.pull(mean_errors(tested)), DAMPING, 1e-6)
            columns.append(-(graphs.push(direction) * mean_errors(graphs)).sum(1))
        return torch.stack(columns, dim=1)

    return Contest(own, {"CG on PyTorch's kept graphs": by_iterations}, agree, model.note)
