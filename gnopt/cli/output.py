"""An experiment's output folder, which several commands share without harming one another's results.

Each command has its own files, its own record and its own lock. Results that no longer belong with the
newest model are moved to a subfolder, and are never deleted.
"""

import os
from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gnopt.errors import FormatError, InputError
from gnopt.locks import LockedError, locked
from gnopt.storage import is_present, read_document, staged, write_document

MODEL = "model.safetensors"
BEST = "best.safetensors"
CHECKPOINT = "checkpoint.safetensors"
APPROXIMATION = "approximation.npz"
APPROXIMATIONS = "approximations"
PREDICTIONS = "predictions.csv"
INFLUENCE = "influence.csv"
CALIBRATION = "calibration.png"
LAST_RECORD = "run.json"
LAST_FAILURE = "failure.json"
SUPERSEDED = "superseded"

_FORMAT = "gnopt-run"
_VERSION = 1

_RESULTS = {
    "train": [MODEL, BEST, "factors.safetensors", "training.png", CALIBRATION],
    "predict": [PREDICTIONS],
    "influence": [INFLUENCE],
    "jacobian": [],  # Its settings say where they are.
    "solve": ["solution.npy", "right_hand_side.npy", "convergence.png", APPROXIMATION],
    "spectrum": ["eigenvalues.png", "density.png", "density.npz", "approximations.png", APPROXIMATIONS],
    "scaling": ["scaling.png", "scaling.csv"],
    "demo": ["solution.npy", "convergence.png"],
}
"""The files that each command may leave, besides its record."""

_USERS_OF_THE_MODEL = ("jacobian", "solve", "spectrum", "scaling", "predict", "influence")
"""The commands whose results a new model supersedes."""

Record = dict[str, Any]


class OutputFolder:
    """The folder as one ``command`` uses it. Only rank 0 has to do with it."""

    def __init__(self, path: Path, command: str) -> None:
        self.path = path
        self.command = command

    def require_writable(self) -> None:
        existing = nearest_existing(self.path)
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(
                f"the output cannot go to {self.path}: {existing} is not a folder that can be written"
            )

    def held(self) -> AbstractContextManager[object]:
        """Keep a second run of this command out of the folder, which must exist."""
        if self.command == "demo" and self.record("solve"):
            raise InputError(f"{self.path} holds the results of gnopt solve; choose another --output")
        return self._lock(self.command)

    def record(self, command: str) -> Record | None:
        """The record that goes with a command's results, if it has any here."""
        for name in (_own_name(LAST_RECORD, command), LAST_RECORD):
            record = _read_record(self.path / name)
            if record and record["command"] == command:
                return record
        return None

    def publish(self, files: dict[str, bytes], record: Record, inputs: Collection[Path]) -> list[str]:
        """Put a finished run's files and record in place. Return the names of those that they supersede.

        Nothing changes until all the files are on the disk. The experiment's own ``inputs`` are moved only
        if a new file takes their place.
        """
        with ExitStack() as stack:
            temporaries = {}
            for name, content in files.items():
                temporaries[name] = stack.enter_context(staged(self.path / name, content))
            self._keep_under_own_name(LAST_RECORD)
            stale = []
            if self.command == "train":
                stale = self._superseded_by_training(files, stack)
            stale = [path for path in stale if not _holds_any(path, inputs)]
            moved = self.move_aside(stale + self._originals_replaced_by(files, inputs))
            for name, temporary in temporaries.items():
                temporary.replace(self.path / name)
        self._write_record(_own_name(LAST_RECORD, self.command), record)
        self._note_last_run(record)
        return moved

    def note_interruption(self, record: Record) -> None:
        """Write only run.json, so that the training's own record stays with the model that it describes."""
        self._keep_under_own_name(LAST_RECORD)
        self._note_last_run(record)

    def _note_last_run(self, record: Record) -> None:
        """Write run.json, and forget this command's earlier failure. Another command's is kept."""
        self._write_record(LAST_RECORD, record)
        self._keep_under_own_name(LAST_FAILURE)
        if _read_record(self.path / LAST_FAILURE):
            (self.path / LAST_FAILURE).unlink(missing_ok=True)
        self._forget_own_failure()

    def note_failure(self, record: Record) -> None:
        self._keep_under_own_name(LAST_FAILURE)
        self._write_record(LAST_FAILURE, record)
        self._forget_own_failure()

    def _forget_own_failure(self) -> None:
        (self.path / _own_name(LAST_FAILURE, self.command)).unlink(missing_ok=True)

    def _keep_under_own_name(self, name: str) -> None:
        """Copy the record that is about to be replaced to its command's own name, unless that is taken."""
        record = _read_record(self.path / name)
        if record is None or record["results"].get("status") == "interrupted":
            return
        own_name = _own_name(name, record["command"])
        if not is_present(self.path / own_name):
            self._write_record(own_name, record)

    def _superseded_by_training(self, files: dict[str, bytes], held_locks: ExitStack) -> list[Path]:
        """What would lie beside the new files, and look as if it belonged with them."""
        stale = [self.path / name for name in _RESULTS["train"] if name not in files]
        if MODEL not in files:
            # A factorization is taking the place of a network.
            stale.append(self.path / CHECKPOINT)
        elif is_present(self.path / MODEL) and (self.path / MODEL).read_bytes() == files[MODEL]:
            return stale  # The model is the same, so the other commands' results still hold.

        for command in _USERS_OF_THE_MODEL:
            record = self.record(command)
            if record is None or _names_other_weights(record["settings"]):
                continue
            try:
                held_locks.enter_context(self._lock(command))
            except LockedError:  # It is running, and may be using its files.
                continue
            stale += [self.path / name for name in _RESULTS[command]]
            stale.append(self.path / _own_name(LAST_RECORD, command))
            if command == "jacobian":
                stores = [self.path / name for name in _stores_inside(record["settings"])]
                # A link may lead to a scratch file system, from which nothing can be renamed to here.
                stale += [store for store in stores if _holds_any(self.path, [store])]
        return stale

    def _originals_replaced_by(self, files: dict[str, bytes], inputs: Collection[Path]) -> list[Path]:
        """The files that are about to change, and that running the command again would not bring back."""
        originals = []
        for name, content in files.items():
            path = self.path / name
            is_foreign_model = name == MODEL and self.record("train") is None
            is_original = is_foreign_model or _holds_any(path, inputs)
            if is_original and is_present(path) and path.read_bytes() != content:
                originals.append(path)
        return originals

    def move_aside(self, stale: list[Path]) -> list[str]:
        """Move those that exist to a new, dated folder, and return their names."""
        destination = self.path / SUPERSEDED / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"
        moved = []
        for path in stale:
            if not is_present(path):
                continue
            name = path.relative_to(self.path)
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            path.rename(destination / name)
            moved.append(str(name))
        return moved

    def _lock(self, command: str) -> AbstractContextManager[object]:
        refusal = f"another gnopt {command} is writing to {self.path}; wait for it, or choose another output"
        return locked(self.path / f".{command}.lock", refusal)

    def _write_record(self, name: str, record: Record) -> None:
        write_document(self.path / name, _FORMAT, _VERSION, record)


def nearest_existing(folder: Path) -> Path:
    """The folder itself, or else the nearest one above it that exists."""
    return next(path for path in (folder, *folder.absolute().parents) if is_present(path))


def _holds_any(path: Path, others: Collection[Path]) -> bool:
    """Whether one of the others is this very file, or lies in this folder, once links are followed."""
    return any(other.resolve().is_relative_to(path.resolve()) for other in others)


def _own_name(name: str, command: str) -> str:
    """Such as run-train.json, for run.json."""
    return name.replace(".json", f"-{command}.json")


def _read_record(path: Path) -> Record | None:
    """The record in this file, or None if it is missing or is no record."""
    if not is_present(path):
        return None
    try:
        record = read_document(path, _FORMAT, _VERSION)
    except FormatError:
        return None
    is_whole = all(isinstance(record.get(key), dict) for key in ("settings", "results"))
    if not is_whole or str(record.get("command")) not in _RESULTS:
        return None
    return record


def _names_other_weights(settings: Record) -> bool:
    """Whether a run's weights came from a file that training leaves alone."""
    weights = settings["model"]["weights"]
    return weights is not None and _inside_output(weights, settings) not in (MODEL, BEST, CHECKPOINT)


def _stores_inside(settings: Record) -> list[str]:
    """The store and the export of a run of gnopt jacobian, as far as they are in its output folder."""
    jacobian = settings["jacobian"]
    paths = [jacobian["folder"] or os.path.join(settings["output"], "jacobian")]
    if jacobian["hmlp"] is not None:
        paths.append(f"{jacobian['hmlp']}0")
    names = [_inside_output(path, settings) for path in paths]
    return [name for name in names if name is not None]


def _inside_output(path: str, settings: Record) -> str | None:
    """A recorded path relative to the recorded output folder, or None if it is not below that."""
    relative = os.path.relpath(path, settings["output"])
    if relative.split(os.sep)[0] in (os.curdir, os.pardir):
        return None
    return relative
