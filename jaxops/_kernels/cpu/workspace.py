"""Memory for a large program's temporaries on a CPU, kept from one call to the next.

XLA allocates the temporaries anew in each call. The system then has to map and clear them, which can take a quarter
of the time. But XLA also puts temporaries into a donated argument that nothing reads. So a large program borrows a few
blocks as such arguments, and gives them back as its last results. The system supplies only the pages that get used.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend.backend import get_compile_options

from jaxops._core.settings import chosen_instructions, use_platform
from jaxops._kernels.cpu.spare import unwritten

# A block holds one temporary at a time. Those that find no block are allocated as usual.
BLOCKS = (ShapeDtypeStruct((2**28,), np.uint8),) * 5
LARGE = 2**23  # bytes in one temporary. Below this, the C library mostly keeps a program's memory by itself
_MOST_IDLE = 4  # sets of blocks; each call that runs beside another needs its own


class Workspace:
    """The blocks of one device. They are freed with the last of the sessions and functions that share them."""

    def __init__(self, allocate: Callable[[], list[Array]], most_idle: int) -> None:
        self._allocate, self._most_idle = allocate, most_idle
        self._idle: list[list[Array]] = []
        self._lock = threading.Lock()

    def lend(self, compiled: Callable[..., list[Array]], *arguments: object) -> list[Array]:
        """Call a program that takes the blocks last, and return its other results."""
        results = compiled(*arguments, *self._take())
        with self._lock:
            self._idle = [results[-len(BLOCKS) :], *self._idle][: self._most_idle]
        return results[: -len(BLOCKS)]

    def _take(self) -> list[Array]:
        """Blocks whose last call has ended well. With others, this call would wait for that one, or fail with it."""
        with self._lock:
            ended = next((each for each in self._idle if each[0].is_ready()), None)  # type: ignore[attr-defined]
            self._idle = [each for each in self._idle if each is not ended]
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            if ended is not None:
                return jax.block_until_ready(ended)
        return self._allocate()


_shared: weakref.WeakValueDictionary[tuple[jax.Device, bool], Workspace] = weakref.WeakValueDictionary()


def workspace_of(device: jax.Device, instructions: str, *, keeps: bool) -> Workspace:
    fresh = Workspace(_allocator(device, instructions), _MOST_IDLE if keeps else 0)
    return _shared.setdefault((device, keeps), fresh)


def with_blocks(results: list[Array]) -> list[Array]:
    """What a program that borrows must return."""
    return results + unwritten(BLOCKS, after=results)


def has_unlimited_addresses() -> bool:
    """Under `ulimit -v`, even the pages of a block that are never used would count."""
    import resource

    return resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY


@functools.cache
def _allocator(device: jax.Device, instructions: str) -> Callable[[], list[Array]]:
    """Only a program can make an array without writing it. This one has no code, so JAX's disk cache is left out."""
    with use_platform("cpu"), chosen_instructions(instructions), jax.default_device(device):
        text = jax.jit(lambda: unwritten(BLOCKS)).lower().as_text()
    options = get_compile_options(1, 1, device_assignment=np.array([[device]]))
    return functools.partial(device.client.compile_and_load(text, [device], options).execute, [])
