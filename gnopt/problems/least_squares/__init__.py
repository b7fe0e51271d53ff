"""Nonlinear least squares for plain NumPy residuals.

From the outside in:

- ``fit`` checks the arguments, and ``result`` and ``covariance`` describe the answer.
- ``descent`` runs the optimiser, and runs it again if the derivatives prove wrong.
- ``problem``, ``trail`` and ``model`` are what the optimiser sees. The shape of J chooses how a step is
  found: ``tall_model``, ``dense_model``, ``gram_model``, ``sparse_model`` or ``large_model``.
- ``verdict`` and ``plateaus`` say when to end.
- ``jacobians`` gives J by tracing or ``differences``, and ``agreement`` checks it.
- ``residual`` wraps the user's function, ``broadcast`` refuses a common slip in it, and ``kept_state``
  protects what it keeps between calls.
"""
