"""The same workloads in PyTorch and curvlinops."""

import dataclasses
import operator
from functools import partial

import torch
from curvlinops import (
    EKFACLinearOperator,
    GGNLinearOperator,
    KFACInverseLinearOperator,
    SubmatrixLinearOperator,
)
from workloads import median_times

from gnopt import nn

BLOCK_COLUMNS = 32
"""curvlinops takes least time for each column of a block in batches of this many."""


def torch_layer(layer):
    """PyTorch's layers have the same arguments as gnopt's, and but for Dense the same names."""
    arguments = dataclasses.asdict(layer)
    if isinstance(layer, nn.Dense):
        return torch.nn.Linear(**arguments)
    return getattr(torch.nn, type(layer).__name__)(**arguments)


def torch_module(net):
    module = torch.nn.Sequential(*map(torch_layer, net.layers)).to(getattr(torch, net.dtype.name))
    module.load_state_dict({name: torch.tensor(value) for name, value in net.named_parameters().items()})
    return module


def trained_by_adam(net, X, labels, epochs=3, batch_size=256):
    """The weights of a classifier, by name, after some epochs in float32."""
    module = torch_module(net).float()
    optimizer = torch.optim.Adam(module.parameters())
    inputs = torch.tensor(X).split(batch_size)
    targets = torch.tensor(labels).split(batch_size)
    for batch, batch_targets in epochs * list(zip(inputs, targets, strict=True)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(batch), batch_targets).backward()
        optimizer.step()
    return {name: weight.numpy() for name, weight in module.state_dict().items()}


class Curvlinops:
    """K is ``scale`` times curvlinops' matrix, in the batch size at which its product is fastest."""

    def __init__(self, work, batch_sizes=None):
        self.module = torch_module(work.net)
        if work.loss == "squared":
            # PyTorch takes the mean over the outputs too, where gnopt takes half their sum.
            self.loss = torch.nn.MSELoss()
            self.scale = work.y.shape[1] / 2
        else:
            self.loss = torch.nn.CrossEntropyLoss()
            self.scale = 1

        X = torch.tensor(work.X)
        y = torch.tensor(work.y)
        v = torch.ones(work.net.parameters.size, dtype=X.dtype)
        batches = {}
        matrices = {}
        products = {}
        for size in batch_sizes or (500, 2500, len(X)):
            batches[size] = list(zip(X.split(size), y.split(size), strict=True))
            matrices[size] = self._operator(GGNLinearOperator, batches[size])
            products[size] = partial(operator.matmul, matrices[size], v)
        self.batch_size = size
        if len(products) > 1:
            times = median_times(products, rounds=2)
            self.batch_size = min(times, key=times.get)
        self.data = batches[self.batch_size]
        self.matrix = matrices[self.batch_size]

    def product(self, V):
        return self.scale * (self.matrix @ V)

    def block(self, rows, cols):
        submatrix = SubmatrixLinearOperator(self.matrix, rows.tolist(), cols.tolist())
        dtype = next(self.module.parameters()).dtype
        return self.scale * (submatrix @ torch.eye(len(cols), dtype=dtype))

    def kronecker_inverse(self, damping):
        """The inverse of the eigenvalue-corrected Kronecker form, up to a constant factor."""
        form = self._operator(EKFACLinearOperator, self.data, separate_weight_and_bias=False)
        return KFACInverseLinearOperator(form, damping=damping / self.scale, use_exact_damping=True)

    def _operator(self, kind, data, **options):
        parameters = list(self.module.parameters())
        return kind(self.module, self.loss, parameters, data, check_deterministic=False, **options)
