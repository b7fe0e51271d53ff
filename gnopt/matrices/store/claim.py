"""A writer's hold on a folder: its lock, and the plan from which any later job can carry on."""

import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.errors import DamagedError, InputError
from gnopt.locks import locked
from gnopt.matrices.store.manifest import BLOCK_NAME, CLAIM, FORMAT, LOCK, MANIFEST, VERSION
from gnopt.storage import differences, is_present, read_document, write_document

# A block or the manifest, or the hidden temporary file of either.
_OURS = re.compile(rf"\.?({BLOCK_NAME}|{re.escape(MANIFEST)})(\.[0-9a-f]{{32}}\.tmp)?")


class Plan(NamedTuple):
    """``keys`` fixes the order of the samples, and ``block_entries`` the size of a block."""

    origin: dict[str, str]
    keys: Array
    block_entries: int


def store_files(folder: Path) -> list[Path]:
    """The manifest first, then the blocks and whatever a killed writer has left."""
    return sorted((path for path in folder.iterdir() if _OURS.fullmatch(path.name)), reverse=True)


@contextmanager
def claimed(folder: Path, plan: Plan) -> Iterator[Plan]:
    """Hold the lock of a folder that has no other matrix. Yield its earlier plan if any, or else this."""
    # A folder that is refused should not be left with a lock file.
    _earlier_claim(folder, plan.origin)
    with locked(folder / LOCK, f"another job is writing to {folder}", keep_file=True):
        earlier = _earlier_claim(folder, plan.origin)
        earlier_keys = np.frombuffer(base64.b64decode(earlier.get("keys", "")), "<u8")
        if np.array_equal(np.sort(earlier_keys), np.sort(plan.keys)):
            plan = Plan(plan.origin, earlier_keys, earlier["block_entries"])
        encoded_keys = base64.b64encode(plan.keys.astype("<u8").tobytes()).decode()
        write_document(folder / CLAIM, FORMAT, VERSION, plan._asdict() | {"keys": encoded_keys})
        yield plan


def _earlier_claim(folder: Path, origin: dict[str, str]) -> dict[str, Any]:
    """The claim on the blocks in the folder, if there are any, and they are of this same matrix."""
    documents = _readable_documents(folder)
    files = store_files(folder)
    if not files:
        return {}
    owner = documents.get(MANIFEST) or documents.get(CLAIM)
    if not owner:
        raise InputError(
            f"{folder} holds {files[0].name}, which is not part of a store; choose another folder"
        )
    changed = differences(owner.get("origin", {}), origin)
    if changed:
        raise InputError(f"{folder} holds a store with other {changed}; remove it, or choose another folder")
    return documents.get(CLAIM, {})


def _readable_documents(folder: Path) -> dict[str, dict[str, Any]]:
    """The claim and the manifest, by their file names.

    One that is cut short may be replaced if the other is whole, but not one of another program or version.
    """
    documents = {}
    damage = []
    for name in (CLAIM, MANIFEST):
        if not is_present(folder / name):
            continue
        try:
            documents[name] = read_document(folder / name, FORMAT, VERSION)
        except DamagedError as error:
            damage.append(error)
    if damage and not documents:
        raise DamagedError(f"{damage[0]}; remove the folder, or choose another")
    return documents
