"""A writer's hold on a folder: its lock, and the plan from which any later job can carry on."""

import base64
import fcntl
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.errors import DamagedError, InputError
from gnopt.matrices.store.manifest import BLOCK_NAME, CLAIM, FORMAT, MANIFEST, VERSION
from gnopt.storage import differences, read_document, write_document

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
    """Hold the lock of a folder that has no other matrix. The plan of an earlier job goes before this one."""
    folder.mkdir(parents=True, exist_ok=True)
    _earlier_claim(folder, plan.origin)
    with open(folder / ".lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another job is writing to {folder}") from None
        earlier = _earlier_claim(folder, plan.origin)
        keys = np.frombuffer(base64.b64decode(earlier.get("keys", "")), "<u8")
        if np.array_equal(np.sort(keys), np.sort(plan.keys)):
            plan = Plan(plan.origin, keys, earlier["block_entries"])
        text = base64.b64encode(plan.keys.astype("<u8").tobytes()).decode()
        write_document(folder / CLAIM, FORMAT, VERSION, plan._asdict() | {"keys": text})
        yield plan


def _earlier_claim(folder: Path, origin: dict[str, str]) -> dict[str, Any]:
    """The claim on the blocks in the folder, if there are any, and they are of this same matrix."""
    names = [path.name for path in store_files(folder)]
    documents, damage = {}, []
    for name in filter(lambda name: (folder / name).exists(), (CLAIM, MANIFEST)):
        try:
            documents[name] = read_document(folder / name, FORMAT, VERSION)
        except DamagedError as error:
            damage.append(error)
    # One that is cut short may be replaced if the other is whole, but not one of another program or version.
    if damage and not documents:
        raise DamagedError(f"{damage[0]}; remove the folder, or choose another")
    owner = documents.get(MANIFEST) or documents.get(CLAIM, {})
    if names and not owner:
        raise InputError(f"{folder} holds {names[0]}, which is not part of a store; choose another folder")
    if names and (changed := differences(owner.get("origin", {}), origin)):
        raise InputError(f"{folder} holds a store with other {changed}; remove it, or choose another folder")
    return documents.get(CLAIM, {}) if names else {}
