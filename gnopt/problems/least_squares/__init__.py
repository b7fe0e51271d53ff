"""Nonlinear least squares for plain NumPy residuals.

From the outside in:

- ``curve_fit`` makes a residual of a model and its ``curve_data``, and finishes fits that stall at ``kinks``.
- ``fit`` checks the ``arguments`` and ``scipy_keywords``, and assembles the parts. The losses are in
  ``robust`` and ``custom_loss``.
- ``result`` describes the answer, and ``report`` prints it. ``uncertainty`` takes its errors from the
  ``covariance``, or from ``large_errors`` where that would not fit.
- ``descent`` runs the optimiser, and runs it again if the derivatives prove wrong.
- ``problem``, ``trail`` and ``model`` are what the optimiser sees. The shape of J chooses how a step is
  found: ``tall_model``, ``dense_model``, ``gram_model``, ``sparse_model`` or ``large_model``.
- ``verdict``, ``plateaus`` and ``tolerances`` say when to end.
- ``jacobians`` gives J, ``traced`` or by ``differences``, and ``agreement`` checks it.
- ``residual`` wraps the user's function, ``broadcast`` refuses a common slip in it, and ``kept_state``
  protects what it keeps between calls.
"""
