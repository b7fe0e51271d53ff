"""A PyTorch module as a source of curvature, run by PyTorch itself. Importing a file here imports PyTorch.

``objective`` turns a user's module, its ``samples`` and one of its ``losses`` into an objective, once the
module has passed an ``examination``. ``source`` holds a copy of it (``copying``), which ``running`` calls,
with ``substitutes`` for a few kernels. ``linearization`` gives J·v and Jᵀ·g from PyTorch's ``graph``, with a
few faster ``tangents``. Those are all that products with K need, and the ``hessian`` needs little more.

``panel`` and ``jacobian`` make A of those products, and of its ``entries``.

Training in epochs needs none of that. It runs a ``trainee`` in training mode, with seeded ``randomness``.
"""
