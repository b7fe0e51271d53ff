"""What the contract tests share. Each runs on CuPy and on its stand-in, through the fixture ``xp``."""

import importlib

from tests import oracles


def fetched(value):
    """The host's copy of a result, which must have been on the device."""
    assert type(value).__module__.startswith("cupy"), f"{type(value)} is not on the device"
    return value.get().toarray() if hasattr(value, "nnz") else value.get()


def assert_close(found, expected, tolerance=1e-10):
    oracles.assert_close(fetched(found), expected, tolerance)


def device_sparse(matrix, kind="csr"):
    return getattr(importlib.import_module("cupyx.scipy.sparse"), f"{kind}_array")(matrix.asformat(kind))


def device_operator(matrix):
    forward, backward = matrix.__matmul__, matrix.T.__matmul__
    kind = importlib.import_module("cupyx.scipy.sparse.linalg").LinearOperator
    return kind(
        matrix.shape, matvec=forward, rmatvec=backward, matmat=forward, dtype=matrix.dtype, rmatmat=backward
    )
