"""``save_approximation`` and ``load_approximation``. docs/formats.md describes the file."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gnopt.checks import one_of, positive_number, require_memory, whole_number
from gnopt.device import use_device
from gnopt.errors import FormatError, InputError
from gnopt.matrices.absent import AbsentMatrix
from gnopt.matrices.base import Matrix
from gnopt.matrices.explicit import as_matrix
from gnopt.parallel import Communicator, communicator
from gnopt.solvers.approximation import Approximation
from gnopt.solvers.direct import Direct, Identity
from gnopt.solvers.hierarchical.elimination import Hierarchical
from gnopt.solvers.kronecker import RotatedDiagonal
from gnopt.solvers.methods import ALL_METHODS
from gnopt.solvers.saved.archive import Archive, opened_archive, reported_as_damage, write_archive
from gnopt.solvers.saved.fingerprint import Fingerprint, fingerprint_of
from gnopt.solvers.sparse.factor import SparseDirect
from gnopt.solvers.woodbury import Woodbury
from gnopt.storage import PathLike

_FORMS: dict[str, type[Hierarchical | Woodbury | RotatedDiagonal | Direct | SparseDirect | Identity]] = {
    "hierarchical": Hierarchical,
    "low_rank": Woodbury,
    "sampled": Woodbury,
    "rows": Woodbury,
    "kronecker": RotatedDiagonal,
    "units": RotatedDiagonal,
    "diagonal": RotatedDiagonal,
    "direct": Direct,
    "sparse": SparseDirect,
    "cg": Identity,
}
"""The class that each method builds."""


class Header(NamedTuple):
    """``settings`` is what the command line asked for when it built P, and is None in any other file."""

    method: str
    order: int
    damping: float
    error: float
    met_tol: bool
    settings: dict[str, Any] | None


class _Remembered(AbsentMatrix):
    """What a file tells of its K, which is enough to save the approximation again."""

    def __init__(self, fingerprint: Fingerprint, xp: Any, comm: Communicator) -> None:
        super().__init__(len(fingerprint.probe), fingerprint.norm, xp, comm)
        self.fingerprint = fingerprint


def save_approximation(P: Approximation, path: PathLike, settings: dict[str, Any] | None = None) -> None:
    """Write P to one file, with its measured error and its matrix's fingerprint. Collective."""
    K = P.matrix
    with K.comm.validating() as same:
        path = Path(path)
        same["paths"] = str(path)
    form = _FORMS.get(P.method)
    if form is None or type(P) is not form:
        raise InputError(
            f"a {type(P).__name__} from the {P.method} method cannot be saved: "
            f"the format holds only the approximations of the built-in methods, {', '.join(_FORMS)}"
        )
    assert isinstance(P, form)
    fingerprint = K.fingerprint if isinstance(K, _Remembered) else fingerprint_of(P)
    header = Header(P.method, P.shape[0], P.damping, P.error, bool(P.met_tol), settings)
    arrays = fingerprint.to_arrays() | {"suspects": P.suspects} | P.to_arrays()
    write_archive(path, header._asdict(), arrays, K.comm)


def load_approximation(
    path: PathLike, *, expect: Any = None, comm: Any = None, device: str | None = None
) -> Approximation:
    """The approximation that ``P.save`` wrote, on any number of ranks.

    ``expect`` is a matrix. A file that was saved for another, beyond rounding, is refused with a
    ``FormatError``. With ``comm``, the ranks divide P between them. ``device`` is ``"cpu"`` or ``"cuda"``.
    By default P is where ``expect`` is, and on its ranks.
    """
    expected = None
    if expect is not None:
        expected = as_matrix(expect).in_float64()
    ranks = communicator(getattr(expected, "comm", None) if comm is None else comm)
    xp = getattr(expected, "xp", np) if device is None else use_device(device)

    with opened_archive(Path(path), ranks) as archive:
        header = _header(archive)
        fingerprint = Fingerprint.from_arrays(archive, header.order)
        K: Matrix = _Remembered(fingerprint, xp, ranks)
        if expected is not None:
            _require_same_matrix(archive.path, fingerprint, expected, ranks)
            # P takes its ranks and its device from its matrix.
            if expected.comm.size == ranks.size and expected.xp is xp:
                K = expected

        method = ALL_METHODS[header.method]
        with ranks.together():
            require_memory(archive.nbytes / ranks.size, f"the approximation in {path}", xp)
        P = _FORMS[header.method].from_arrays(archive, K, header.damping, method)
        P.suspects = archive.indices("suspects", (None,), header.order)
    P.error = header.error
    P.met_tol = header.met_tol
    return P


def read_header(path: PathLike, comm: Communicator) -> Header:
    """Return a file's header, without reading its arrays. Collective."""
    with opened_archive(Path(path), comm) as archive:
        return _header(archive)


def _header(archive: Archive) -> Header:
    with reported_as_damage(archive.path):
        header = Header(**archive.header)
        return header._replace(
            method=one_of(header.method, _FORMS, "method"),
            order=whole_number(header.order, "order"),
            damping=positive_number(header.damping, "damping", or_zero=True),
            error=float(header.error),
            met_tol=bool(header.met_tol),
            settings=None if header.settings is None else dict(header.settings),
        )


def _require_same_matrix(path: Path, fingerprint: Fingerprint, K: Matrix, ranks: Communicator) -> None:
    stale = f"the approximation in {path} is stale: it was built for a different matrix"
    order = len(fingerprint.probe)
    with ranks.together():
        if K.shape[0] != order:
            raise FormatError(f"{stale}, of order {order:,} and not {K.shape[0]:,}")
    mismatch = fingerprint.mismatch(K)
    with ranks.together():
        if mismatch > 0:
            raise FormatError(
                f"{stale}, whose product with a test vector differs by a relative {mismatch:.2g}; "
                "the weights, the data, the loss or the function for the entries are not the same"
            )
