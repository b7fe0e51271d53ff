"""``"sparse"``: the Cholesky factorisation of a sparse K + λI, in an order that keeps the factor sparse.

``analysis`` finds what the factor will cost, ``ldl`` computes it, ``factor`` holds it, and ``method`` joins
them.
"""
