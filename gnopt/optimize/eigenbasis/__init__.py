"""Mini-batch steps in the eigenbasis of each layer's Kronecker factors.

``descent`` derives the method and joins its parts. ``blocks`` moves the parameters, in the coordinates of
``basis``. ``pace`` sizes the steps, from the running means of ``trend``, and ``guard`` says when to undo
them. ``arrays`` has the few calls that differ between NumPy, CuPy and PyTorch.
"""
