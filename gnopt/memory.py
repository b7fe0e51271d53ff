"""The one memory policy: how much a job may take, and how the ranks of a node divide it.

Each limit applies to a pool: the machine, a cgroup, a Slurm allocation, or the process alone. A job is
refused if it exceeds ``memory_limit``, the least of them. Default budgets are fractions of ``memory_share``,
for which each pool is first divided between the ranks that draw on it.
"""

import functools
import gc
import os
import re
import resource
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import device_bytes, is_device

KEPT_BYTES = 1 << 29
"""The most that a matrix on the host keeps, by default, in order to save work."""

_KEPT_PARTS = 8
"""Training holds up to four matrices at once, and they should leave half of the memory to its solver."""

_DEVICE_KEPT_PARTS = 4

_PROC = Path("/proc/self")

_CGROUP_FILES = {"cgroup": ["memory.limit_in_bytes"], "cgroup2": ["memory.max", "memory.high"]}
"""By the type of the mount. Above ``memory.high`` a process is not killed, but it all but stops."""

_RESOURCE_LIMITS = [
    (resource.RLIMIT_AS, "VmSize", "the memory left under ulimit -v"),
    (resource.RLIMIT_DATA, "VmData", "the memory left under ulimit -d"),
]
"""Each with the field of /proc/self/status that counts against it."""

_SLURM_UNITS = {"K": 1 << 10, "": 1 << 20, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}

_ranks_in_pool: Counter[str] = Counter()


class Limit(NamedTuple):
    """``source`` names it in messages. Processes of one node with the same ``pool`` draw on it together."""

    bytes: int
    source: str
    pool: str | None = None


def memory_limit(xp: Any = np) -> Limit:
    """Return the tightest limit on this process if no other took anything, on the host or on the device."""
    if is_device(xp):
        return Limit(device_bytes(xp), "the GPU's memory")
    return min(_host_limits(), key=lambda limit: limit.bytes)


def memory_share(xp: Any = np) -> int:
    """Return the bytes that this rank can count on while the other ranks of its node take theirs."""
    if is_device(xp):
        return device_bytes(xp)
    shares = []
    for limit in _host_limits():
        ranks = _ranks_in_pool[limit.pool] if limit.pool else 1
        shares.append(limit.bytes // max(ranks, 1))
    return min(shares)


def default_memory_budget(xp: Any = np) -> int:
    """Return the bytes that a matrix may keep in order to save work, unless the user says otherwise."""
    if is_device(xp):
        return memory_share(xp) // _DEVICE_KEPT_PARTS
    return min(KEPT_BYTES, memory_share() // _KEPT_PARTS)


def own_pools() -> set[str]:
    """Return the pools that this process may share with others on its node."""
    return {limit.pool for limit in _host_limits() if limit.pool}


def share_pools(pools_of_ranks: Iterable[set[str]]) -> None:
    """Note the ``own_pools`` of each rank on this node, this one included."""
    counts = Counter(pool for pools in pools_of_ranks for pool in pools)
    # The ranks outside a smaller communicator are still there, so a count never falls.
    for pool, count in counts.items():
        _ranks_in_pool[pool] = max(_ranks_in_pool[pool], count)


def _host_limits() -> list[Limit]:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    machine = Limit(physical, "this machine's memory", "machine")
    return [machine, *_cgroup_limits(_PROC), *_slurm_limits(), *_resource_limits()]


@functools.cache
def _cgroup_limits(proc: Path) -> list[Limit]:
    """The limits of this process's cgroup and of its ancestors, which bind it just the same."""
    limits = []
    for folder, kind in _cgroup_folders(proc):
        for name in _CGROUP_FILES[kind]:
            text = _kernel_text(folder / name).strip()
            if text.isdigit():  # No limit reads as "max", or in version 1 as a huge number.
                # Containers mount different cgroups at one path, so only the inode tells them apart.
                pool = f"cgroup {(folder / name).stat().st_ino}"
                limits.append(Limit(int(text), "the cgroup's memory limit", pool))
    return limits


def _cgroup_folders(proc: Path) -> Iterator[tuple[Path, str]]:
    """The folder of this process's memory cgroup and of each visible ancestor, with the mount's type."""
    groups = {}
    for line in _kernel_text(proc / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = Path(group)
        elif "memory" in controllers.split(","):
            groups["cgroup"] = Path(group)

    for line in _kernel_text(proc / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind = file_system.partition(" ")[0]
        if kind not in groups:
            continue
        # A container's mount shows only the part of the hierarchy below ``root``.
        root, mount_point = mount.split()[3:5]
        inside = Path()
        if groups[kind].is_relative_to(root):
            inside = groups[kind].relative_to(root)
        for ancestor in (inside, *inside.parents):
            yield Path(mount_point, ancestor), kind


def _slurm_limits() -> Iterator[Limit]:
    """What --mem, --mem-per-cpu or --mem-per-gpu allots on this node. Not every site enforces it."""
    counts = {"NODE": 1, "CPU": _slurm_count("SLURM_CPUS_ON_NODE"), "GPU": _slurm_gpus()}
    for unit, count in counts.items():
        size = re.fullmatch(r"(\d+)([KMGT]?)B?", os.environ.get(f"SLURM_MEM_PER_{unit}", "").upper())
        if size is None:
            continue
        allotted = int(size[1]) * _SLURM_UNITS[size[2]] * count
        if allotted:  # --mem=0 asks for the whole node.
            yield Limit(allotted, "the memory that Slurm allots", "slurm")


def _slurm_gpus() -> int:
    # Older versions of Slurm only list the numbers of the node's GPUs.
    listed = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS", "")
    return _slurm_count("SLURM_GPUS_ON_NODE") or len(listed.split(","))


def _slurm_count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdigit() else 0


def _resource_limits() -> Iterator[Limit]:
    for kind, field, source in _RESOURCE_LIMITS:
        cap = resource.getrlimit(kind)[0]
        if cap != resource.RLIM_INFINITY:
            yield Limit(_room_under(cap, field), source)


@functools.cache
def _room_under(cap: int, field: str) -> int:
    """The cap less what the process has mapped, of which the libraries alone are hundreds of megabytes.

    It is measured once, so that a method that was chosen to fit a budget is later held to the same one.
    """
    mapped = re.search(rf"^{field}:\s*(\d+) kB", _kernel_text(_PROC / "status"), re.MULTILINE)
    if mapped is None:
        return cap
    return max(cap - 1024 * int(mapped[1]), 0)


def _kernel_text(path: Path) -> str:
    """A file of /proc or /sys, or nothing where the system has no such file."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keep Python from searching for reference cycles, as it does again and again while objects pile up."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
