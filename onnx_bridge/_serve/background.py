"""Work that no request waits for."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable

from onnx_bridge._compile import threads
from onnx_bridge._compile.interrupts import Cancelled

log = logging.getLogger("onnx_bridge")

_SLICE = 0.001  # seconds
_LONGEST_REST = 0.1

_one_at_a_time = threading.Lock()


class Job:
    """Runs `work(job)` on a thread of its own. Jobs that are not `urgent` take turns, and give way to requests.

    Once the event `unless` is set, or Python exits, the job ends at its next `pause`.
    """

    def __init__(self, work: Callable[["Job"], None], what: str, *, unless: threading.Event, urgent: bool) -> None:
        self.urgent, self._unless, self._rested = urgent, unless, 0.0
        self._worker = threads.Worker(functools.partial(self._run, work, what))
        self.has_started = not threads.exiting.is_set() and self._worker.start()

    @property
    def is_running(self) -> bool:
        return self._worker in threads.running

    @property
    def _is_cancelled(self) -> bool:
        return self._unless.is_set() or threads.exiting.is_set()

    def _run(self, work: Callable[["Job"], None], what: str) -> None:
        try:
            with contextlib.nullcontext() if self.urgent else _one_at_a_time:
                self._rested = time.perf_counter()
                work(self)
        except Exception as error:
            if not self._is_cancelled:
                log.warning("%s failed in the background, and the session goes on without it: %s", what, error)

    def pause(self, *_: object) -> None:
        """Call this often from Python code. A request must take Python's lock many times, and would wait for each."""
        if self._is_cancelled:
            raise Cancelled
        if not self.urgent and (worked := time.perf_counter() - self._rested) > _SLICE:
            time.sleep(min(worked, _LONGEST_REST))
            self._rested = time.perf_counter()
