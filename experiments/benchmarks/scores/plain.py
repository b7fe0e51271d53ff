"""Curvature in plain PyTorch, and Krylov methods for any array library, as a user would write them."""

from functools import cached_property

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from torch import func
from torch.nn import functional


def flat(pieces, *leading):
    return torch.cat([piece.reshape(*leading, -1) for piece in pieces], -1)


class KeptGraphs:
    """A classifier's mean cross-entropy. The forward and reverse passes run once, and their graphs are kept.

    Vectors are tensors of shape (p,), or (k, p) for several at once.
    """

    def __init__(self, module, X, y):
        self.module = module
        self.X = X
        self.y = y
        self.weights = list(module.parameters())
        self.logits = module(X)
        self.probabilities = self.logits.detach().softmax(1)

    def push(self, v):
        """J·v. Jᵀ·seed is linear in the seed, so its own reverse pass multiplies by J."""
        seed, pulled = self._reverse_pass
        return self._backward(pulled, [seed], self._split(v), v.ndim == 2)[0]

    def pull(self, g):
        """Jᵀ·g."""
        return flat(self._backward([self.logits], self.weights, [g], g.ndim == 3), *g.shape[:-2])

    def curved(self, tangent):
        """The loss's Hessian in the logits, (diag p − ppᵀ)/n, times each sample's tangent."""
        p = self.probabilities
        return p * (tangent - (p * tangent).sum(-1, keepdim=True)) / len(p)

    def product(self, v):
        return self.pull(self.curved(self.push(v)))

    def fisher_product(self, v):
        errors = self.probabilities - functional.one_hot(self.y, self.logits.shape[1])
        return self.pull(errors * (errors * self.push(v)).sum(-1, keepdim=True) / len(errors))

    def hessian_product(self, v):
        return flat(self._backward(self._gradient, self.weights, self._split(v), False))

    @cached_property
    def _reverse_pass(self):
        seed = torch.zeros_like(self.logits, requires_grad=True)
        return seed, torch.autograd.grad(self.logits, self.weights, seed, create_graph=True)

    @cached_property
    def _gradient(self):
        loss = functional.cross_entropy(self.logits, self.y)
        return torch.autograd.grad(loss, self.weights, create_graph=True)

    def _backward(self, outputs, inputs, cotangents, is_batched):
        return torch.autograd.grad(
            outputs, inputs, cotangents, retain_graph=True, is_grads_batched=is_batched
        )

    def _split(self, v):
        pieces = v.split([weight.numel() for weight in self.weights], -1)
        shapes = [(*v.shape[:-1], *weight.shape) for weight in self.weights]
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def jacobian_rows(module, X):
    """J, of shape (samples, outputs, p)."""
    weights = {name: weight.detach() for name, weight in module.named_parameters()}

    def outputs(weights, x):
        return func.functional_call(module, weights, x[None])[0]

    pieces = func.vmap(func.jacrev(outputs), (None, 0))(weights, X).values()
    return torch.cat([piece.flatten(2) for piece in pieces], 2)


def weighted_rows(module, X):
    """A, with AᵀA the Gauss-Newton matrix of the summed cross-entropy, of shape (samples·outputs, p)."""
    J = jacobian_rows(module, X)
    p = module(X).detach().softmax(1)[:, :, None]
    return (p.sqrt() * (J - (p * J).sum(1, keepdim=True))).flatten(0, 1)


def conjugate_gradients(product, b, damping, rtol):
    """x with ‖b − (K + λI)x‖ ≤ rtol·‖b‖, for a vector b, or for each row of a matrix."""
    x = 0 * b
    residual = b
    direction = b
    energy = _dots(b, b)
    target = rtol**2 * energy
    while (energy > target).any():
        image = product(direction) + damping * direction
        length = energy / _dots(direction, image)
        x = x + length * direction
        residual = residual - length * image
        previous_energy = energy
        energy = _dots(residual, residual)
        direction = residual + energy / previous_energy * direction
    return x


def lanczos_rules(product, starts, steps):
    """The nodes and weights of a Gauss rule for each row of ``starts``, each shaped (probes, steps)."""
    vectors = starts / _dots(starts, starts) ** 0.5
    previous = 0
    beta = 0
    coefficients = []
    for _ in range(steps):
        following = product(vectors) - beta * previous
        alpha = _dots(vectors, following)
        following -= alpha * vectors
        beta = _dots(following, following) ** 0.5
        previous = vectors
        vectors = following / beta
        coefficients.append([np.asarray(alpha)[:, 0], np.asarray(beta)[:, 0]])
    rules = [eigh_tridiagonal(alphas, betas[:-1]) for alphas, betas in np.array(coefficients, float).T]
    return np.array([nodes for nodes, _ in rules]), np.array([basis[0] ** 2 for _, basis in rules])


def _dots(a, b):
    return (a * b).sum(-1)[..., None]
