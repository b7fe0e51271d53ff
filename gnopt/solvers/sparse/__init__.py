"""``"sparse"``: the Cholesky factorisation of a sparse K + λI, in an order that keeps the factor sparse.

``analysis`` finds the order and what the factor will cost, ``factor`` computes it, and ``method`` joins them.
"""
