"""Functions of a vector of six entries in ±(0.2, 0.9), which between them use the rules that fitters need."""

import numpy as np
import scipy.signal
import scipy.sparse
import scipy.special as sp
from numpy import linalg

from gnopt import autodiff as ad

SPARSE = scipy.sparse.csr_array(np.tri(6) * np.arange(1, 7) - 2 * np.eye(6, k=2))
SPMATRIX = scipy.sparse.csc_matrix(SPARSE)
DIFFERENCES = scipy.sparse.diags_array([-1.0, 1.0], offsets=[0, -1], shape=(6, 5))
ROWS = [0, 1, 2, 0, 0, 2]
COLUMNS = [0, 1, 2, 1, 1, 0]
GRID = np.array([0, 0.5, 0.7, 1.5, 2, 3])


def flat(*parts):
    """All the numbers in one real vector."""
    joined = np.concatenate([np.ravel(part) for part in parts])
    return np.concatenate([joined.real, joined.imag])


def square(x):
    """Not symmetric, but either triangle gives a definite matrix."""
    return x[[[0, 1, 2], [3, 4, 5], [1, 0, 3]]] + np.diag([3.0, 5.0, 8.0])


def each(names, call):
    return {name: lambda x, name=name: flat(call(getattr(sp, name), x)) for name in names.split()}


SPECIAL = {
    **each("erfcx dawsn erfi erfinv log_ndtr exprel ellipk ellipe j0 j1 i0 i1 i0e i1e", lambda f, x: f(x)),
    **each("erfcinv ndtri logit expi exp1 y0 y1 k0 k1 k0e k1e wrightomega", lambda f, x: f(abs(x))),
    **each("yn kn ive gammainc gammaincc", lambda f, x: f(2, abs(x))),
    **each("jv yv iv kv kve hankel1 hankel2", lambda f, x: f([[0], [1.5]], x + 1j * x[::-1])),
    **each("beta betaln xlog1py", lambda f, x: f(1 + x, 2 + x[::-1])),
    **each("betainc hyp1f1", lambda f, x: f(1.5, 2, abs(x))),
    "hyp2f1": lambda x: sp.hyp2f1(0.5, 1, 2.5, x),
    "narrow orders": lambda x: flat(
        sp.hyp1f1(np.uint8(255), 300, x), sp.hyp2f1(np.int8(12), np.int8(11), np.int8(127), x)
    ),
    "sici": lambda x: flat(*sp.sici(1 + x)),
    "lambertw": lambda x: flat(sp.lambertw(1 + x, tol=1e-14), sp.lambertw(1j + x, -1, 1e-14)),
    "voigt": lambda x: sp.voigt_profile(x[0] + GRID**4, 1 + x[1], 1 + x[2]),
    "np.i0": np.i0,
    "spherical": lambda x: flat(
        ad.spherical_jn([[0], [1], [3]], x),
        ad.spherical_yn(1, 2 + x, derivative=True),
        ad.spherical_in(2, x + 1j),
        ad.spherical_kn([[0], [2]], 2 + x),
    ),
}
MATRICES = {
    "cholesky": lambda x: flat(linalg.cholesky(square(x)), linalg.cholesky(square(x), upper=True)),
    "eigh": lambda x: flat(*linalg.eigh(np.stack([square(x), square(-x)])), linalg.eigvalsh(square(x), "U")),
    "slogdet": lambda x: flat(*linalg.slogdet(-square(x))),
    "lstsq": lambda x: flat(*linalg.lstsq(np.vander(x + GRID, 3), np.sin(x))),
    "pinv": lambda x: flat(linalg.pinv(x.reshape(2, 3)), linalg.pinv(x.reshape(3, 2))),
    "powers": lambda x: flat(linalg.matrix_power(square(x), -3), linalg.multi_dot([x[:3], square(x), x[3:]])),
    "triangular": lambda x: ad.solve_triangular(square(x), x[:3], lower=True),
    "solve": lambda x: flat(ad.solve(square(x), x[:3]), ad.solve(square(x), x.reshape(3, 2))),
    "kron": lambda x: np.kron(x[:2], x.reshape(2, 3)),
    "vecdot": lambda x: np.vecdot(x.reshape(2, 3), x[:3]),
    "expm": lambda x: ad.expm(-square(x) * GRID[:, None, None]),
    "expm of a list": lambda x: flat(ad.expm([[1j * x[0], x[1]], [0, -x[2]]])),
}
NUMERICS = {
    "gradient": lambda x: flat(
        np.gradient(x, GRID + x[0] * GRID**2 / 50, edge_order=2), *np.gradient(x.reshape(2, 3), 2 + x[0])
    ),
    "correlate": lambda x: flat(np.correlate(x[:2], x * 1j, "same"), np.correlate(x, x[:4], "same")),
    "piecewise": lambda x: np.piecewise(x, [x > 0, x > 0.6], [np.log, x[0], lambda x: x**2]),
    "block": lambda x: np.block([[x[:4].reshape(2, 2), x[4:, None]], [np.zeros((1, 2)), x[0]]]),
    "insert": lambda x: flat(np.insert(x, [0, 2], 1), np.insert(GRID, 1, x[:2]), np.dstack([x, GRID])),
    "flips": lambda x: np.flipud(x.reshape(2, 3)) * np.fliplr(x.reshape(2, 3)),
    "signs": lambda x: flat(np.fmod(3 * x, x[::-1]), np.copysign(x, x[::-1] - 0.25) * x),
    "meshgrid": lambda x: np.hypot(*np.meshgrid(x, GRID[:2])),
    "bincount": lambda x: np.bincount(ROWS, x, minlength=4),
    "ends": lambda x: flat(np.diff(x, prepend=0, append=x[:2]), np.interp(4 * x, GRID, x, x[0], 0)),
    "p-norm": lambda x: linalg.norm(x.reshape(2, 3), 3, axis=1),
    "fftconvolve": lambda x: flat(scipy.signal.fftconvolve(x, GRID, "same")),
    "steps": lambda x: np.heaviside(x, 0.5) * np.logaddexp2(x, 1) + np.ptp(x),
    "missing": lambda x: flat(
        np.nanmean(x + np.where(GRID < 1, np.nan, 0)), np.fmax(x, [np.nan, 0] * 3), np.fmin(0, x)
    ),
}
SPARSE_ALGEBRA = {
    "products": lambda x: flat(SPARSE @ x, x @ SPARSE, SPARSE.T.dot(x), SPMATRIX * x, x * SPMATRIX),
    "dot": lambda x: flat(SPARSE.tocoo().dot(x), SPMATRIX.dot(x[0]).dot(x)),
    "blocks": lambda x: flat(SPARSE @ np.outer(x, x[:2] * 1j), np.outer(x[:2], x) @ DIFFERENCES),
    "entrywise": lambda x: flat((SPARSE * x) @ x, (x[:, None] * SPARSE / x[0]).toarray(), SPARSE - x),
    "pencil": lambda x: ad.spsolve(SPARSE + x[0] * SPARSE.T / 9 - SPARSE * x[1] / 9, x),
    "submatrix": lambda x: (SPARSE * x)[[4, 0, 4]][:, 1:][:, GRID[1:] > 0.6].toarray(),
    "matrix pencil": lambda x: (SPMATRIX - SPMATRIX * x[0]) * x,
    "diffusion": lambda x: ad.spsolve(DIFFERENCES.T @ ad.diags_array(np.exp(x)) @ DIFFERENCES, GRID[1:]),
    "diagonals": lambda x: (
        ad.spsolve(ad.diags([x[1:], 3 + x, [x[0]]], [-1, 0, 2], format="csc"), x * 1j).imag
    ),
    "triplets": lambda x: ad.factorized(ad.csc_array((x + 2, (ROWS, COLUMNS))))(np.outer(x[:3], x[4:])),
    "compressed": lambda x: ad.csr_matrix((x, COLUMNS, [0, 2, 5, 6]), shape=(3, 4)).toarray(),
    "adjoint": lambda x: flat(ad.splu(SPARSE + 1j * x[0] * SPARSE.T).solve(x, "H"), ad.splu(SPARSE).solve(x)),
}
SCIENTIFIC = SPECIAL | MATRICES | NUMERICS | SPARSE_ALGEBRA
