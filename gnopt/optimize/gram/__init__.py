"""A damped Gauss-Newton step for a dense A that is too large for a quick SVD.

The v that minimises ‖b + Av‖² + λ‖v‖² has two forms, of which the one with the smaller Gram matrix G is used:

    v = −(AᵀA + λI)⁻¹Aᵀb = −Aᵀ(AAᵀ + λI)⁻¹b.

``system`` takes the cheapest of four ways that is accurate for the λ at hand:

1. A partial Cholesky factor of G (``low_rank``), if few eigenvalues come near λ, as for a network.
2. The Cholesky factor of G + λI. Forming G leaves errors of about ε‖A‖², so for a small λ the step is refined
   against A itself. That fails as λ nears those errors.
3. QR factorisations (``orthogonal``), whose errors of ε‖A‖ compete only with √λ.
4. The SVD, which alone can leave out the directions of mere rounding.
"""

from gnopt.optimize.gram.system import GramSystem, suits_gram

__all__ = ["GramSystem", "suits_gram"]
