"""The stand-in's sparse arrays and operators."""

import numpy as np
import scipy.sparse

from tests.standin.arrays import STATE, bare, dressed


def _bare(value):
    return value.matrix if isinstance(value, Sparse) else bare(value)


def _dressed(value):
    return Sparse(value) if scipy.sparse.issparse(value) else dressed(value)


class Sparse:
    __module__ = "cupyx.scipy.sparse"

    def __init__(self, matrix):
        if matrix.dtype.char not in "?fd":
            raise ValueError("CuPy's sparse arrays hold only booleans and floats")
        assert matrix.data.flags.c_contiguous, "cuSPARSE would read strided values wrongly"
        self.matrix = matrix

    def __getattr__(self, name):
        if name in "shape ndim dtype nnz format has_canonical_format".split():
            return getattr(self.matrix, name)
        if name in "T data indices indptr row col coords".split():
            return _dressed(getattr(self.matrix, name))
        if (
            name
            in "astype copy diagonal eliminate_zeros power sum sum_duplicates toarray tocoo tocsr".split()
        ):
            return lambda *args, **kwargs: _dressed(getattr(self.matrix, name)(*args, **kwargs))
        raise AttributeError(name)

    def get(self):
        STATE.downloads.append(self.nnz)
        return self.matrix.copy()

    def __matmul__(self, other):
        return _dressed(self.matrix @ _bare(other))

    def __sub__(self, other):
        return _dressed(self.matrix - _bare(other))

    def __getitem__(self, index):
        return _dressed(self.matrix[bare(index, True)])


def _constructor(kind):
    def construct(source, *args, **kwargs):
        return Sparse(
            kind(source.copy() if scipy.sparse.issparse(source) else _bare(source), *args, **kwargs)
        )

    return construct


FORMATS = {
    name: _constructor(getattr(scipy.sparse, name)) for name in ("coo_array", "csc_array", "csr_array")
}


class LinearOperator:
    __module__ = "cupyx.scipy.sparse.linalg"

    def __init__(self, shape, matvec, rmatvec, matmat, dtype, rmatmat):
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.matvec, self.rmatvec, self.matmat, self.rmatmat = matvec, rmatvec, matmat, rmatmat
