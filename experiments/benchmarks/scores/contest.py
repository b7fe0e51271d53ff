"""How gnopt and its peers are checked against each other, and then timed."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

clock = time.perf_counter
"""A worker replaces it if CPU time is wanted."""

TOLERANCES = {"float32": 1e-3, "float64": 1e-9}
"""Relative to the largest entry. Sums of a million terms in float32 differ by up to a tenth of this."""

ROUNDS = 2
TURN_SECONDS = 0.04
"""The sides take turns, so that a busy machine slows all alike. A turn outlasts the spinning of the previous
library's idle threads, which OpenBLAS keeps up for about 30 ms."""

OUTCLASSED = 1.5
"""A peer that is this much slower than another is not timed again."""

LONG_SECONDS = 0.25
"""A call that takes this long averages over the machine's noise, and is timed only once."""


class Part(NamedTuple):
    """A peer that does only this ``share`` of a job of equal pieces. Its time is scaled up."""

    call: Callable
    share: float


class Score(NamedTuple):
    own_seconds: float = math.nan
    peer: str = ""
    peer_seconds: float = math.nan
    note: str = ""
    failure: str = ""
    name: str = ""

    @property
    def ratio(self):
        return self.peer_seconds / self.own_seconds


def require_close(own, peer, tolerance=None):
    """Raise unless they are equal, relative to the largest entry, to the tolerance of the coarser dtype."""
    own = np.asarray(own)
    peer = np.asarray(peer)
    if own.shape != peer.shape:
        raise AssertionError(f"the shapes are {own.shape} and {peer.shape}")
    tolerance = tolerance or max(TOLERANCES[own.dtype.name], TOLERANCES[peer.dtype.name])
    require_at_most(abs(own - peer).max(), tolerance * abs(peer).max(), "the difference")


def require_at_most(value, limit, what):
    if not value <= limit:
        raise AssertionError(f"{what} is {value:.3g}, above {limit:.3g}")


class Contest(NamedTuple):
    """gnopt's call, its peers' calls by name, and ``check(own result, peer's result)``, which may raise."""

    own: Callable
    peers: dict[str, Callable | Part]
    check: Callable = require_close
    note: str = ""

    def score(self):
        """The least time of gnopt and of its best peer. The calls for the check also warm both up."""
        peers = {name: peer if isinstance(peer, Part) else Part(peer, 1) for name, peer in self.peers.items()}
        result = self.own()
        for peer in peers.values():
            self.check(result, peer.call())
        del result

        own = math.inf
        times = dict.fromkeys(peers, math.inf)
        for _ in range(ROUNDS):
            own = _improved(own, Part(self.own, 1))
            times = {name: _improved(seconds, peers[name]) for name, seconds in times.items()}
            best = min(times, key=times.get)
            times = {name: seconds for name, seconds in times.items() if seconds <= OUTCLASSED * times[best]}
        return Score(own, best, times[best], self.note)


def _improved(seconds, part):
    """The least time for the whole job, after one more turn."""
    if LONG_SECONDS < seconds * part.share < math.inf:
        return seconds
    return min(seconds, least_seconds(part.call) / part.share)


def least_seconds(call):
    """The least time in a turn. A call that starts among spinning threads is repeated, unless it is long."""
    times = [seconds_of(call)]
    while sum(times) < TURN_SECONDS or (len(times) == 1 and times[0] < LONG_SECONDS):
        times.append(seconds_of(call))
    return min(times)


def seconds_of(call):
    start = clock()
    call()
    return clock() - start
