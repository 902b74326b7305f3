"""Keeping long work off the main thread, where Ctrl-C or any other signal's handler may raise between two bytecodes.

Such an exception would leave an import, a cache of JAX's or a session half changed. It would also wait for native code,
and be dropped in JAX's callback for the garbage collector. So the main thread only waits, and no handler is touched.
"""

import contextvars
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import jax

from onnx_bridge._compile.threads import Worker

_Result = TypeVar("_Result")
_BRIEF = 0.02  # seconds
_caller_left: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("caller_left")


class Cancelled(Exception):
    """Ends work that is no longer wanted."""


def call_interruptibly(function: Callable[[], _Result]) -> _Result:
    """`function()`, with the caller's 64-bit mode and none of its other thread-local settings.

    If the caller is interrupted, `function` goes on unseen until its end or its next `stop_if_abandoned`.
    """
    if threading.current_thread() is not threading.main_thread():
        return function()
    results: list[_Result] = []
    failures: list[BaseException] = []
    is_x64, context, left = has_x64(), contextvars.copy_context(), threading.Event()

    def work() -> None:
        _caller_left.set(left)
        try:
            with jax.enable_x64(is_x64):
                results.append(function())
        except BaseException as error:
            failures.extend([] if left.is_set() else [error])  # its traceback refers to this list

    worker = Worker(lambda: context.run(work))
    try:
        if not worker.start():
            return function()
        worker.wait()
    except BaseException:
        left.set()
        raise
    if failures:
        raise failures.pop()
    return results.pop()


def has_x64() -> bool:
    return jax.config.jax_enable_x64  # type: ignore[attr-defined]


def stop_if_abandoned(*_: object) -> None:
    if (left := _caller_left.get(None)) is not None and left.is_set():
        raise Cancelled


class LoopCaller:
    """Calls one executable that loops, and waits for it in a way that Ctrl-C ends, unlike the wait in `np.asarray`.

    XLA may take a program for cheap, since it cannot see into our kernels, and then runs it on the caller's thread.
    So the call gets a thread of its own, unless the last one was brief.
    """

    def __init__(self) -> None:
        self._was_brief = False

    def __call__(self, run: Callable[[], list[jax.Array]]) -> list[jax.Array]:
        started = time.perf_counter()
        results = jax.block_until_ready(run() if self._was_brief else call_interruptibly(run))
        self._was_brief = time.perf_counter() - started < _BRIEF
        return results
