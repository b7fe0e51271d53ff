"""When a run writes its checkpoint within an epoch, and when it is interrupted."""

import time

import numpy as np

from gnopt.problems.training.request import Request

CHECKPOINT_SECONDS = 60.0
"""A kill loses at most about this much work, and a write takes a small part of it."""

POLL_SECONDS = 0.5
"""The ranks agree on the time this often. A call at each step would slow a small model down."""


class Pauses:
    """The ranks' clocks differ, so they count steps to the next poll, at which their mean decides."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.is_interrupted = False
        self._steps_between = 1
        self._steps_left = 1
        self._polled_at = time.monotonic()
        self._written_at = self._polled_at

    def note_checkpoint(self) -> None:
        self._written_at = time.monotonic()

    def is_due(self) -> bool:
        """Count a step, and return whether to write the checkpoint before the next. Collective."""
        self._steps_left -= 1
        if self._steps_left:
            return False
        now = time.monotonic()
        comm = self._request.comm
        own = np.array([now - self._polled_at, now - self._written_at, self._request.is_interrupted_here()])
        since_poll, since_write, interrupted_share = (comm.sum(own) / comm.size).tolist()
        if since_poll < POLL_SECONDS:
            self._steps_between *= 2
        else:
            self._steps_between = max(1, int(self._steps_between * POLL_SECONDS / since_poll))
        self._steps_left = self._steps_between
        self._polled_at = now

        self.is_interrupted = interrupted_share > 0
        return self.is_interrupted or since_write >= CHECKPOINT_SECONDS
