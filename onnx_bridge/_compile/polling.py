"""Waiting for a short stage without going to sleep.

JAX runs a stage on a thread of its own. Waking a caller that sleeps meanwhile can take longer than a small model.
"""

import functools
import os
import threading
import time

from jax import Array

from jaxops.extend import cpu

_PATIENCE = 1e-3  # seconds
_MOST_MISSES, _RETRY_EVERY = 3, 32  # calls
_give_way = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


class Poller:
    """For one executable. It polls only while that pays, and never when threads take turns: it keeps Python's lock."""

    def __init__(self) -> None:
        self._caller, self._misses = 0, 0

    def wait_briefly(self, result: Array) -> None:
        if result.is_ready():  # type: ignore[attr-defined]
            return
        previous, self._caller = self._caller, threading.get_ident()
        if previous != self._caller or not _has_spare_core():
            return
        if self._misses >= _MOST_MISSES and self._misses % _RETRY_EVERY:
            self._misses += 1
            return
        deadline = time.perf_counter() + _PATIENCE
        while not (is_ready := result.is_ready()) and time.perf_counter() < deadline:  # type: ignore[attr-defined]
            _give_way()  # the kernels' threads need every core, this one too
        self._misses = 0 if is_ready else self._misses + 1


@functools.cache
def _has_spare_core() -> bool:
    return cpu.cores > 1
