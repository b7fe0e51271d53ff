"""A store as the files from which HMLP's GOFMM reads a Gauss-Newton matrix."""

import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gnopt.backend import Indices, batches
from gnopt.checks import require_bytes
from gnopt.errors import InputError
from gnopt.matrices.store.manifest import Manifest
from gnopt.matrices.store.reader import StoredPanel
from gnopt.parallel import communicator
from gnopt.storage import PathLike, write_bytes

ROWS = 2048
_COLUMNS = 1024


def export_hmlp(
    folder: PathLike, prefix: PathLike, *, drop_biases: bool = False, comm: Any = None
) -> list[Path]:
    """Write the store in ``folder`` as PREFIX0, PREFIX2048, …: the unscaled J of a dense network, in float32.

    The loss must be squared. HMLP has no biases, so a network with some needs ``drop_biases``, which leaves
    their columns out. No file is replaced by a different one, and PREFIX0 appears last. With ``comm``, the
    ranks divide the files.
    """
    folder, ranks = Path(folder), communicator(comm)
    with ranks.together():
        manifest = Manifest.read(folder)
        loss, _, scale = manifest.origin.get("loss", "").partition(" × ")
        if loss != "Squared":
            raise InputError(
                f"HMLP's layout is for a network under the squared loss, which {folder} does not hold"
            )
        order, panels = (
            _weights(manifest, drop_biases),
            [StoredPanel(folder, p, manifest, np) for p in manifest.panels],
        )
        ends = np.cumsum([0, *(len(panel.kept) for panel in panels)])
        paths = {first: Path(f"{prefix}{first}") for first in range(0, ends[-1] + 1, ROWS)}
        beyond = paths.pop(ends[-1], None) or Path(f"{prefix}{len(paths) * ROWS}")
        if beyond.exists():
            raise InputError(f"{beyond} exists, and would be read as further rows; choose another prefix")
        beyond.parent.mkdir(parents=True, exist_ok=True)
        needed = 4 * ROWS * len(order) * sum(not path.exists() for path in paths.values())
        require_bytes(
            needed, shutil.disk_usage(beyond.parent).free, "the export", f"the free space in {beyond.parent}"
        )

    def pieces(first: int) -> Iterator[memoryview]:
        for part in batches(len(order), _COLUMNS):
            columns = np.zeros((part.stop - part.start, ROWS), np.float32)
            for panel, offset in zip(panels, ends.tolist(), strict=False):
                if (start := max(offset, first)) < (stop := min(offset + len(panel.kept), first + ROWS)):
                    values = panel.gathered(slice(start - offset, stop - offset), order[part])
                    columns[:, start - first : stop - first] = values.T / math.sqrt(float(scale))
            yield columns.data

    # Files that exist are compared first, so that a refusal leaves no mixture of two matrices.
    new = ranks.decide([first for first, path in paths.items() if not path.exists()])
    for firsts in (sorted(paths.keys() - new), new[1:], new[:1]):
        with ranks.together():
            for first in firsts[ranks.share(len(firsts))]:
                write_bytes(paths[first], pieces(first), replace=False)
    return list(paths.values())


def _weights(manifest: Manifest, drop_biases: bool) -> Indices:
    """Layer by layer, with the unit's index fastest."""
    order, start = [], 0
    for name, shape in manifest.layout.items():
        if len(shape) == 2:
            order.append(start + np.arange(math.prod(shape)).reshape(shape).T.ravel())
        elif not name.endswith("bias"):
            raise InputError(f"HMLP's layout has only dense layers, but {name} has shape {shape}")
        elif not drop_biases:
            raise InputError(
                f"HMLP's layout has no biases, but there is {name}; set drop_biases to leave them out"
            )
        start += math.prod(shape)
    return np.concatenate(order)
