"""The bridge's own threads. Python's exit waits for them, since ending one inside XLA aborts the process."""

import _thread
import atexit
import os
import threading
import time
from collections.abc import Callable

_PATIENCE = 0.1  # seconds

exiting = threading.Event()
running: set["Worker"] = set()
_last_end = float("-inf")


class Worker:
    """Runs `work` once. An exception from a signal's handler may interrupt `start` and `wait` at any point.

    That does not hold for the `start` and `join` of a `threading.Thread`, so the caller uses neither.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = [work]  # it is taken out, so that a worker that has ended keeps nothing alive
        self._busy = threading.Lock()
        self._busy.acquire()

    def start(self) -> bool:
        """Returns False if the process can have no more threads."""
        try:
            running.add(self)
            _thread.start_new_thread(self._launch, ())
        except BaseException as error:
            running.discard(self)
            is_refusal = isinstance(error, RuntimeError) and error.__traceback__ and not error.__traceback__.tb_next
            if not is_refusal:  # a handler's exception has the handler's frame below this one
                raise
            return False
        return True

    def _launch(self) -> None:
        running.add(self)  # `start` may have been interrupted just after it had succeeded
        try:
            threading.Thread(target=self._run, name="onnx_bridge", daemon=True).start()
        except RuntimeError:
            self._run()

    def _run(self) -> None:
        global _last_end
        try:
            self._work.pop()()
        finally:
            _last_end = time.monotonic()
            running.discard(self)
            self._busy.release()

    def wait(self) -> None:
        while self in running:
            self._busy.acquire(timeout=_PATIENCE)  # a signal that another thread receives does not end a wait


def wait() -> None:
    """Return once no worker is left."""
    while workers := list(running):
        workers[0].wait()


@atexit.register
def _end() -> None:
    exiting.set()
    wait()
    # A thread that has left Python's list may still be freeing XLA's objects, and would abort if Python ended now.
    time.sleep(max(_last_end + _PATIENCE - time.monotonic(), 0))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=running.clear)
