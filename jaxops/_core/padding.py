"""The few things that padding rules do with arrays. Inside a rule, each size of a `Padded` is an int or a `Size`.

What lies beyond the true size is garbage, NaN included. A rule calls `fill` before anything can read it.
Every function here takes plain arrays and ints too.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.padded import Padded, Tensor, TensorLike
from jaxops._core.size import Dim, NeedsExact, Number, Size, equal, hint, is_one, resolved
from jaxops._core.size_trace import active_trace

T = TypeVar("T")
Plain: TypeAlias = Array | np.ndarray
AnyArray: TypeAlias = Plain | Padded
Stored = TypeVar("Stored", bound=Plain)  # a NumPy array stays on the host wherever there is nothing to do
Given = TypeVar("Given", bound=AnyArray)


def as_tensor(x: TensorLike) -> Tensor:
    """A `Padded` as it is, and anything else as a JAX array."""
    return x if isinstance(x, (Padded, Array)) else jnp.asarray(x)


@overload
def padded(data: Array, sizes: Iterable[Dim]) -> Tensor: ...
@overload
def padded(data: Plain, sizes: Iterable[Dim]) -> AnyArray: ...
def padded(data: Plain, sizes: Iterable[Dim]) -> AnyArray:
    """`data` with these true sizes. Static axes are cut to size, and if all are static the result is plain."""
    sizes = tuple(map(resolved, sizes))
    pairs = zip(sizes, data.shape, strict=True)
    data = refit(data, [capacity if isinstance(size, Size) else size for size, capacity in pairs])
    return Padded(cast(Array, data), sizes) if any(isinstance(size, Size) for size in sizes) else data


@overload
def raw(x: Tensor) -> Array: ...  # type: ignore[overload-overlap]
@overload
def raw(x: T) -> T: ...
def raw(x: object) -> object:
    """The array at its capacity, garbage included."""
    return x.data if isinstance(x, Padded) else x


def mapped(function: Callable[[Array], Array], x: Tensor) -> Tensor:
    """An elementwise function of one array, with no care for what it does to the padding."""
    return padded(function(raw(x)), x.shape)


def is_padded(x: object, axes: Iterable[int] | None = None) -> bool:
    """Whether it is a `Padded`, and given `axes`, whether any of those has a run-time size."""
    return isinstance(x, Padded) and (axes is None or any(isinstance(x.sizes[axis], (Size, Array)) for axis in axes))


def require_static(x: object, axes: Iterable[int] | None = None) -> None:
    """Give up on padding `axes`, by default all: the caller traces again with those sizes exact, if it can."""
    axes = None if axes is None else list(axes)
    if isinstance(x, Padded) and is_padded(x, axes):
        raise NeedsExact(*(x.sizes if axes is None else [x.sizes[axis] for axis in axes]))


def static_size(x: AnyArray, axis: int) -> int:
    """The size of an axis that cannot stay padded."""
    require_static(x, [axis])
    return cast(int, x.shape[axis])


def holds(condition: bool | Size) -> bool:
    """Whether a condition on sizes is true. One that only the device can test is assumed, and checked there."""
    if isinstance(condition, Size) and condition.traced:
        condition.tape.guard(condition, True)
        return True
    return bool(condition)


def require_at_most(size: Dim, limit: Dim, message: str) -> None:
    """Require `size <= limit`. `message` may mention {value} and {limit}."""
    if resolved(size) is not resolved(limit) and not holds(size <= limit):
        raise ValueError(message.format(value=size, limit=limit))


def on_device(size: Number | ArrayLike, dtype: DTypeLike = np.int32) -> Array:
    """A size as a device scalar."""
    if not isinstance(size := resolved(size), Size):
        return jnp.asarray(size).astype(dtype)
    trace = active_trace()
    return trace.once((size.index, np.dtype(dtype)), lambda: jnp.asarray(trace.size_on_device(size)).astype(dtype))


def on_device_together(sizes: Iterable[Dim]) -> Array:
    """Sizes, of which one at least is a `Size`, as a vector of int32 on the device."""
    sizes = list(map(resolved, sizes))
    key = ("vector", *[(size.index,) if isinstance(size, Size) else size for size in sizes])
    return active_trace().once(key, lambda: jnp.stack(list(map(on_device, sizes))))


def positions(capacity: int, axis: int, ndim: int) -> Array:
    """0, 1, 2, ... along `axis`, shaped to broadcast against an array of `ndim` dimensions."""
    return lax.broadcasted_iota(np.int32, [capacity if at == axis % ndim else 1 for at in range(ndim)], axis % ndim)


def valid(x: AnyArray, axes: Iterable[int] | None = None) -> Array:
    """True where `x` is real along `axes`, by default all. It broadcasts against `raw(x)`."""
    masks = [
        _mask(resolved(x.shape[axis]), raw(x).shape[axis], axis % x.ndim, x.ndim)
        for axis in (range(x.ndim) if axes is None else axes)
        if is_padded(x, [axis])
    ]
    return functools.reduce(jnp.logical_and, masks) if masks else jnp.ones((1,) * x.ndim, bool)


def _mask(size: Dim | Array, capacity: int, axis: int, ndim: int) -> Array:
    def make() -> Array:
        return lax.lt(positions(capacity, axis, ndim), on_device(size))

    return active_trace().once((size.index, capacity, axis, ndim), make) if isinstance(size, Size) else make()


def fill(x: Stored | Padded, value: ArrayLike, axes: Iterable[int] | None = None) -> Stored | Array:
    """`raw(x)`, with `value` in the padding of `axes`, by default of all."""
    axes = None if axes is None else list(axes)
    if not is_padded(x, axes):
        return raw(x)
    return jnp.where(valid(x, axes), raw(x), jnp.asarray(value, x.dtype))


def harmless(x: T) -> T:
    """`x` with ones in its padding: a NaN there would reach the gradient of whatever is broadcast against it."""
    if isinstance(x, Padded) and jnp.issubdtype(x.dtype, jnp.inexact):
        return cast(T, padded(fill(x, 1), x.shape))
    return x


def share_axis(arrays: dict[str, Any], axes: dict[str, int], broadcast: dict[str, int] | None = None) -> None:
    """`match` the named axes of `arrays`, which it updates. Those in `broadcast` may have size 1. Any may be None."""
    for named in (axes, axes | broadcast) if broadcast else (axes,):
        present = {name: axis for name, axis in named.items() if arrays.get(name) is not None}
        matched = match(*((arrays[name], axis) for name, axis in present.items()), broadcast=named is not axes)
        arrays.update(zip(present, matched, strict=True))


def refit(data: Stored, capacities: Sequence[int]) -> Stored | Array:
    """A plain array cut, or extended with zeros, to the shape `capacities`."""
    if tuple(capacities) == data.shape:
        return data
    data = cast(Stored, data[tuple(slice(capacity) for capacity in capacities)])
    extra = [(0, capacity - length) for capacity, length in zip(capacities, data.shape, strict=True)]
    return with_pads(data, extra) if any(amount for _, amount in extra) else data


def with_pads(data: Plain, pads: Sequence[tuple[int, int]], value: ArrayLike = 0) -> Array:
    """`data` with `value` before and after each axis. Unlike `lax.pad`, it takes random keys."""
    if not jnp.issubdtype(data.dtype, jax.dtypes.prng_key):
        return lax.pad(data, jnp.asarray(value, data.dtype), [(*each, 0) for each in pads])
    return jax.random.wrap_key_data(
        with_pads(jax.random.key_data(data), [*pads, (0, 0)]), impl=jax.random.key_impl(data)
    )


def reserve(size: Dim, bound: int | None = None) -> tuple[Dim, int]:
    """The size and capacity for a new axis. `bound` is a capacity that is certain to be enough, if one is known."""
    size = resolved(size)
    if isinstance(size, Size):
        return active_trace().reserve(size, bound)
    if isinstance(size, int) and size < 0:
        raise ValueError(f"a size cannot be negative, got {size}")
    return size, size


def match(*axes: tuple[Given, int], broadcast: bool = False) -> list[Given | Tensor]:
    """Make (array, axis) pairs that must be equally long share one size and one capacity. Returns the arrays.

    With `broadcast`, an axis of size 1 is allowed too, and becomes static.
    """
    size: Dim = axes[0][0].shape[axes[0][1]]
    for x, axis in axes[1:]:
        other = x.shape[axis]
        if broadcast and is_one(other):
            continue
        if broadcast and is_one(size):
            size = other
        elif equal(size, other):
            size = resolved(size) if isinstance(other, Size) else other
        elif broadcast and hint(size) == 1 and equal(size, 1):
            size = other
        elif not (broadcast and equal(other, 1)):
            raise ValueError(f"sizes {size} and {other} do not match, in shapes {[x.shape for x, _ in axes]}")
    full = [not (broadcast and is_one(x.shape[axis])) for x, axis in axes]
    capacities = [raw(x).shape[axis] for (x, axis), counts in zip(axes, full, strict=True) if counts]
    size = resolved(size)
    capacity = cast(int, min(capacities) if isinstance(size, Size) else size)
    return [
        with_axis(x, axis, size, capacity) if counts else with_axis(x, axis, 1, 1)
        for (x, axis), counts in zip(axes, full, strict=True)
    ]


def with_axis(x: Given, axis: int, size: Dim, capacity: int) -> Given | Tensor:
    """`x` with another size and capacity on one axis."""
    if x.shape[axis] is size and raw(x).shape[axis] == capacity:
        return x
    data = cast(Array, raw(x))
    return padded(refit(data, replace(data.shape, axis, capacity)), replace(x.shape, axis, size))


def replace(shape: Sequence[T], axis: int, size: T) -> tuple[T, ...]:
    """`shape` with another size on one axis."""
    changed = list(shape)
    changed[axis] = size
    return tuple(changed)


def align(*arrays: Given, skip: int = 0) -> tuple[list[Given | Tensor], tuple[Dim, ...]]:
    """Make arrays broadcast against each other at their capacities, leaving the last `skip` axes alone.

    Returns the arrays, and the sizes of the axes that were broadcast.
    """
    aligned: list[Given | Tensor] = list(arrays)
    sizes = []
    for axis in range(-max(x.ndim for x in arrays), -skip):
        members = [at for at, x in enumerate(aligned) if x.ndim >= -axis]
        for at, x in zip(members, match(*((aligned[at], axis) for at in members), broadcast=True), strict=True):
            aligned[at] = x
        sizes.append(next((size for at in members if not is_one(size := aligned[at].shape[axis])), 1))
    return aligned, tuple(sizes)
