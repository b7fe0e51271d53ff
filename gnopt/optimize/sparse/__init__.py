"""Damped Gauss-Newton steps for a sparse A: the v that minimises ‖b + Av‖² + Σ shiftⱼ·vⱼ².

``system`` is the entry. It keeps what depends only on A's pattern, and chooses between these:

- ``normal`` factorises AᵀA + diag(shifts). ``schur`` first eliminates small independent blocks, ``gram``
  forms what is left, and ``cholesky`` gives it to the library that suits its pattern.
- ``iteration`` is conjugate gradients on A itself. It restores the digits that the normal equations lose,
  and does without a factor, or with an old one, where a new one would cost more.
- ``square`` takes an undamped step of a square system from A's own LU.

All choices compare *work*, counted in multiply-adds on scattered entries, which take about a nanosecond.
"""
