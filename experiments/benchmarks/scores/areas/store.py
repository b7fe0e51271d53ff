"""The Jacobian on disk, beside an .npy file of its rows from torch.func."""

import os
import tempfile
from pathlib import Path

import numpy as np

import gnopt
from scores.contest import Contest, require_close
from scores.models import LOSS, classifier
from scores.plain import weighted_rows
from scores.rows import row

SAMPLES = 400
"""A large store then takes about 100 MB."""

BLOCK_SIDE = 64


class Stores:
    """Both sides' files in a temporary folder, which lasts as long as this object."""

    def __init__(self, case):
        self.model = classifier(case, is_iterated=True)
        self._folder = tempfile.TemporaryDirectory()

    def write_own(self):
        folder = Path(tempfile.mkdtemp(dir=self._folder.name)) / "store"
        K = gnopt.gauss_newton(self.model.given, self.model.X[:SAMPLES], LOSS, reduction="sum")
        gnopt.write_jacobian(K, folder)
        return folder

    def write_plain(self):
        A = weighted_rows(self.model.module, self.model.inputs[:SAMPLES])
        with tempfile.NamedTemporaryFile(dir=self._folder.name, delete=False) as file:
            np.save(file, A.numpy())
            file.flush()
            os.fsync(file.fileno())
        return file.name

    def opened(self):
        return gnopt.open_jacobian(self.write_own()), np.load(self.write_plain(), mmap_mode="r")


@row("write_jacobian", ["MLP network", "MLP module"])
def write(case):
    stores = Stores(case)

    def check(folder, path):
        require_close(gnopt.open_jacobian(folder).diagonal(), np.square(np.load(path)).sum(0))

    return Contest(stores.write_own, {"torch.func and NumPy": stores.write_plain}, check)


@row("K·v from open_jacobian", ["MLP network"])
def product(case):
    stores = Stores(case)
    K, A = stores.opened()
    v = case.normal("v", K.shape[0])
    return Contest(
        lambda: K @ v, {"NumPy's memmap": lambda: A @ v @ A}, note=f"{A.nbytes / 1e6:.0f} MB"
    ).score()


@row("a block from open_jacobian", ["MLP network"])
def block(case):
    stores = Stores(case)
    K, A = stores.opened()
    rows, cols = case.generator("block").integers(K.shape[0], size=(2, BLOCK_SIDE))
    peers = {"NumPy's memmap": lambda: A[:, rows].T @ A[:, cols]}
    return Contest(lambda: K.block(rows, cols), peers, note=f"{A.nbytes / 1e6:.0f} MB").score()
