"""The dense Jacobian of a network's residual, from about one reverse pass in place of one for each row.

In a physics-informed residual, row i depends on the network only at its own sample. So the rows' cotangents
do not overlap, and one array can hold them all, if each entry is labelled with the row that *owns* it. At a
layer Z = W·X, with a column for each sample n, the cotangent G of Z then gives every row its part:

    ∂rᵢ/∂W = Σ G[:, n]·X[:, n]ᵀ, over the columns n that row i owns, in every use of W.

Nothing is assumed about the residual. The owners are carried back through its linear graph beside the values.
Rows that need the same entry, as the equations of a system do, get separate passes. Where many rows need it,
as they need a mean over the samples, they get a dense cotangent.

``passes`` has the labelled cotangents, ``weights`` finds the layers, ``outer_products`` forms the sums above,
and ``sweep`` runs the graph backwards.
"""

from gnopt.autodiff.layer_rows.sweep import layer_rows
from gnopt.autodiff.layer_rows.weights import has_layers

__all__ = ["has_layers", "layer_rows"]
