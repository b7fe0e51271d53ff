"""laplace-torch's posteriors of a classifier, through ASDL, which is its fastest backend for the exact K."""

import copy
import warnings

import torch

import gnopt

FORMS = {
    "Kronecker": ("all", "kron", "kronecker"),
    "last-layer Kronecker": ("last_layer", "kron", "kronecker"),
    "last-layer full": ("last_layer", "full", "full"),
}
"""Each has laplace-torch's subset of weights and its structure, and gnopt's approximation."""

BATCH_SIZE = 500

WHOLE_JACOBIANS = 25
"""It forms the Jacobians of a batch of test samples, so for all layers the batches are smaller."""


class Loader(list):
    """Batches that are cut beforehand, so that a ``DataLoader``'s overhead is not counted against it."""

    def __init__(self, X, y):
        super().__init__(zip(X.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True))
        self.dataset = X


class LaplaceTorch:
    def __init__(self, module, X, y, form):
        from laplace import Laplace
        from laplace.curvature import AsdlGGN

        self.subset, structure, _ = FORMS[form]
        with warnings.catch_warnings(action="ignore"):
            # The backend leaves its hooks on the module.
            self.fitted = Laplace(
                copy.deepcopy(module), "classification", self.subset, structure, backend=AsdlGGN
            )
            self.fitted.fit(Loader(torch.from_numpy(X), torch.from_numpy(y)))
        if structure == "full":  # It factorises at the first use.
            assert self.fitted.posterior_covariance is not None

    def covariance(self, X):
        batches = torch.from_numpy(X).split(WHOLE_JACOBIANS if self.subset == "all" else BATCH_SIZE)
        with warnings.catch_warnings(action="ignore"):
            return torch.cat(
                [self.fitted._glm_predictive_distribution(batch)[1] for batch in batches]
            ).numpy()


def own_posterior(model, X, y, form):
    """gnopt's posterior of a Sequential network or module. It fits at the first prediction, so makes one."""
    subset, _, approximation = FORMS[form]
    if subset == "last_layer" and isinstance(model, torch.nn.Module):
        model = copy.deepcopy(model).requires_grad_(False)
        model[-1].requires_grad_(True)
    elif subset == "last_layer":
        model = model.only(len(model.layers) - 1)
    posterior = gnopt.laplace(model, X, y, "cross_entropy", approximation=approximation)
    posterior.variance(X[:1])
    return posterior
