"""K's relatives: the Hessian, the Fisher matrix and the tangent kernel."""

import torch
from curvlinops import HessianLinearOperator

import gnopt
from scores.contest import Contest
from scores.models import LOSS, MAIN_MODELS, classifier
from scores.plain import jacobian_rows
from scores.rows import row

KERNEL_SAMPLES = {"small": 16, "large": 48}


@row("hessian, H·v", (*MAIN_MODELS, "transformer module"))
def hessian_product(case):
    model = classifier(case)
    H = gnopt.hessian(model.given, model.X, model.y, LOSS)
    graphs = model.graphs()
    v = case.normal("v", model.size)
    tensor = torch.from_numpy(v)
    peers = {"PyTorch, kept graphs": lambda: graphs.hessian_product(tensor)}
    return Contest(lambda: H @ v, peers, note=model.note)


@row("hessian, making it and a first H·v", MAIN_MODELS[:2])
def first_hessian_product(case):
    model = classifier(case)
    v = case.normal("v", model.size)
    tensor = torch.from_numpy(v)
    peers = {
        "PyTorch, kept graphs": lambda: model.graphs().hessian_product(tensor),
        "curvlinops": lambda: model.curvlinops(HessianLinearOperator) @ tensor,
    }
    return Contest(lambda: gnopt.hessian(model.given, model.X, model.y, LOSS) @ v, peers, note=model.note)


@row("fisher, F·v", MAIN_MODELS)
def fisher_product(case):
    model = classifier(case)
    F = gnopt.fisher(model.given, model.X, LOSS, y=model.y)
    graphs = model.graphs()
    v = case.normal("v", model.size)
    tensor = torch.from_numpy(v)
    peers = {"PyTorch, kept graphs": lambda: graphs.fisher_product(tensor)}
    return Contest(lambda: F @ v, peers, note=model.note)


@row("tangent_kernel, Θ·u", MAIN_MODELS)
def tangent_product(case):
    model = classifier(case)
    kernel = gnopt.tangent_kernel(model.given, model.X)
    graphs = model.graphs()
    u = case.normal("u", kernel.shape[0])
    cotangent = torch.from_numpy(u).reshape(graphs.logits.shape)
    peers = {"PyTorch, kept graphs": lambda: graphs.push(graphs.pull(cotangent)).ravel()}
    return Contest(lambda: kernel @ u, peers, note=model.note)


@row("tangent_kernel, all of Θ", MAIN_MODELS)
def whole_tangent_kernel(case):
    model = classifier(case)
    samples = KERNEL_SAMPLES[case.size]

    def by_rows():
        J = jacobian_rows(model.module, model.inputs[:samples]).flatten(0, 1)
        return J @ J.T

    note = f"{model.size:,} parameters, {samples} samples"
    return Contest(
        lambda: gnopt.tangent_kernel(model.given, model.X[:samples])[:, :], {"torch.func": by_rows}, note=note
    )
