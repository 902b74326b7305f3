"""The sizes of the program being traced: their values on the device, and the capacities that they are given."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar

import jax.numpy as jnp
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jaxops._core.buckets import SMALLEST, bucket
from jaxops._core.settings import will_be_lowered
from jaxops._core.size import Dim, NeedsExact, Size, Tape, compute_on_device, equal

REUSE_RATIO = 1.4  # an executable is reused for sizes down to its capacity divided by this


class SizeTrace:
    """A tape, with the device scalar of each root. A front end subclasses it, and makes it `active` while it traces.

    Attributes:
        failed: a device flag that says whether an assumption about a traced size was wrong; None if none was made.
        guards_gradients: whether operators must first clear the padding of their inputs, because the caller may
            differentiate them and does not do that itself.
        skips_padding: whether kernels may leave a result's padding as it lay in memory, since nobody can look at it.
        keeps_small_sizes: whether a new axis stays padded when its size is 0 or 1, instead of being compiled exactly.
    """

    guards_gradients = False
    keeps_small_sizes = False
    skips_padding = False

    def __init__(self, per_octave: int = 1) -> None:
        self.tape = Tape(self)
        self.per_octave = per_octave
        self.failed: Array | None = None
        self._values: dict[int, Array] = {}
        self._reserved: dict[int, tuple[Dim, int]] = {}
        self._memo: dict[Hashable, Array] = {}
        self._jax_trace: object = None  # JAX's trace at the first root

    @contextlib.contextmanager
    def active(self, *, for_lowering: bool = False) -> Iterator["SizeTrace"]:
        """`for_lowering` says that the caller will hand all that is traced to `lower`."""
        token = _active.set(self)
        try:
            with will_be_lowered(True) if for_lowering else contextlib.nullcontext():
                yield self
        finally:
            _active.reset(token)

    @contextlib.contextmanager
    def inner_scope(self) -> Iterator[None]:
        """Forget at the end what was computed inside, since no tracer may leave a `lax` loop or branch."""
        outer = self._values, self._reserved, self._memo, self._jax_trace
        self._values, self._reserved = dict(self._values), dict(self._reserved)
        self._memo, self._jax_trace = {}, get_opaque_trace_state()
        try:
            yield
        finally:
            self._values, self._reserved, self._memo, self._jax_trace = outer

    def root(self, scalar: Array, value: int | None, capacity: int | None, *, traced: bool = False) -> Size:
        """A size that the device holds as `scalar`. `value` is what it is in this call, or pretends to be."""
        size = self.tape.root(value, capacity, traced=traced)
        self._values[size.index] = scalar.astype(int)
        self._jax_trace = self._jax_trace or get_opaque_trace_state()
        return size

    def size_on_device(self, size: Size) -> Array:
        return compute_on_device(size, self._values)

    def once(self, key: Hashable, make: Callable[[], Array]) -> Array:
        """`make()`, which depends on sizes alone. Every layer of a model asks for the same few of these."""
        if self._jax_trace != get_opaque_trace_state():  # inside another transformation, which no tracer may leave
            return make()
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def assume(self, condition: Size, expected: bool) -> None:
        """Take a guard that only the device can check."""
        wrong = self.size_on_device(condition).astype(bool) != expected
        self.failed = wrong if self.failed is None else self.failed | wrong

    def given_capacity(self) -> int | None:
        """The user's bound on a traced size that is made at this point, if there is one."""
        return None

    def prepare(self, function: Callable[..., object], *weights: object, **options: Hashable) -> object:
        """`function(*weights, **options)`, which lays weights out. A front end does that once for constants."""
        return function(*weights, **options)

    def note_bucket(self, size: Size, capacity: int) -> None:
        """Called when a new axis gets a bucket of its own."""

    def reserve(self, size: Size, bound: int | None) -> tuple[Dim, int]:
        if size.index not in self._reserved:
            self._reserved[size.index] = (
                self._reserve_traced(size, bound) if size.traced else self._reserve(size, bound)
            )
        reserved, capacity = self._reserved[size.index]
        return reserved, capacity if bound is None else min(capacity, bound)

    def bucket_for(self, size: int, bound: int | None) -> tuple[int, int]:
        """The least and the greatest size that a program serves if it is traced with a new axis of `size`."""
        capacity = bucket(size, per_octave=self.per_octave)
        least = 0 if capacity == SMALLEST else min(size, int(capacity / REUSE_RATIO))
        return min(least, capacity // 2) if self.per_octave == 1 else least, capacity

    def _reserve(self, size: Size, bound: int | None) -> tuple[Dim, int]:
        if size.hint < 0:
            raise ValueError(f"a size cannot be negative, got {size.hint}")
        # Sizes 0 and 1 broadcast and squeeze unlike the others, so an executable of their own serves them better.
        if size.hint <= 1 and not self.keeps_small_sizes and equal(size, size.hint):
            return size.hint, size.hint
        capacity, least = size.ceiling, 0
        if capacity is None or capacity < size.hint:
            least, capacity = self.bucket_for(size.hint, bound)
            size.ceiling = capacity
            self.note_bucket(size, capacity)
        self.tape.guard(size <= capacity, True)
        self.tape.guard(size >= least, True)
        return size, capacity

    def _reserve_traced(self, size: Size, bound: int | None) -> tuple[Dim, int]:
        capacity = next((each for each in (self.given_capacity(), size.ceiling, bound) if each is not None), None)
        if capacity is None:
            raise NeedsExact(size)
        capacity = capacity if bound is None else min(capacity, bound)
        self.tape.guard(size <= capacity, True)
        if size.hint is not None and size.hint == capacity:
            return size, capacity
        return self.root(jnp.clip(self.size_on_device(size), 0, capacity), capacity, capacity, traced=True), capacity


_active: ContextVar[SizeTrace | None] = ContextVar("size_trace", default=None)


def active_trace() -> SizeTrace:
    if (trace := _active.get()) is None:
        raise ValueError("a padded array was used after the bucketed function that it belongs to had returned")
    return trace


def is_tracing_sizes() -> bool:
    return _active.get() is not None


def skips_padding() -> bool:
    """Whether nobody can look at the padding of what is being traced, or differentiate it."""
    return (trace := _active.get()) is not None and trace.skips_padding
