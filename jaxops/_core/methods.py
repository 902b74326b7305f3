"""What `Padded`'s arithmetic and indexing do."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import rules
from jaxops._core.jit import operator
from jaxops._core.padded import Padded, Tensor, TensorLike, implements
from jaxops._core.padding import holds, is_padded, padded, raw, valid
from jaxops._core.size import Dim, Size, select
from jaxops._core.size_trace import skips_padding
from jaxops._core.slices import sliced_extent, window

_FAR = np.iinfo(np.int32).max
Index: TypeAlias = Dim | tuple[Dim, Dim, int] | None  # one element, a slice's bounds, or a new axis


def _like_first(x: TensorLike) -> TensorLike:
    """`x` with real elements in its padding. A constant there could be a pole, and turn another's gradient NaN."""
    if not isinstance(x, Padded) or not x.data.size or skips_padding():
        return x
    first = lax.stop_gradient(x.data)
    for axis in range(x.ndim):
        first = lax.slice_in_dim(first, 0, 1, axis=axis) if is_padded(x, [axis]) else first
    return padded(jnp.where(valid(x), x.data, first), x.shape)


@implements("arithmetic")
@operator("function", padding=rules.aware)
def combined(arrays: tuple[TensorLike, ...], *, function: Callable[..., Array]) -> Tensor:
    """An elementwise function of our own, which stays the same from call to call."""
    return rules.elementwise(function, *map(_like_first, arrays))


def indexed(x: Padded, key: object) -> Tensor:
    """`x[key]`, for a key without arrays."""
    entries = list(key) if isinstance(key, tuple) else [key]
    ellipses = [at for at, each in enumerate(entries) if each is ...] or [len(entries)]
    left = x.ndim - sum(each is not None and each is not ... for each in entries)
    if left < 0 or len(ellipses) > 1:
        raise IndexError(f"the index {key} does not fit an array of {x.ndim} dimensions")
    entries[ellipses[0] : ellipses[0] + 1] = [slice(None)] * left
    return _indexed(x, key=tuple(map(_index, entries)))


def _index(entry: object) -> Index:
    if not isinstance(entry, slice):
        return None if entry is None else _whole_number(entry)
    if not isinstance(step := 1 if entry.step is None else _whole_number(entry.step), int):
        raise TypeError("a slice's step must be static; for a run-time one, use jaxops.dynamic_strided_slice")
    start, stop = (0, _FAR) if step > 0 else (-1, -_FAR)
    return _whole_number(entry.start, start), _whole_number(entry.stop, stop), step


def _whole_number(value: object, default: int | None = None) -> Any:
    if value is None or isinstance(value, Size):
        return default if value is None else value
    if isinstance(value, (int, np.integer)) and not isinstance(value, bool):
        return min(max(int(value), -_FAR), _FAR)
    if isinstance(value, Array) and not value.ndim and jnp.issubdtype(value.dtype, jnp.integer):
        return value
    raise TypeError("an index of a Padded is an integer, a slice, None, ..., or an array of integers or booleans")


@operator("key", padding=rules.aware)
def _indexed(x: Tensor, *, key: tuple[Index, ...]) -> Tensor:
    axis = 0
    for entry in key:
        if entry is None:
            x = padded(jnp.expand_dims(raw(x), axis), (*x.shape[:axis], 1, *x.shape[axis:]))
        elif isinstance(entry, tuple):
            begin, end, step = entry
            first, length = sliced_extent(x, axis, begin, end, step)
            if step < 0 and not (isinstance(begin, int) and begin >= -1):  # a start before the axis picks nothing
                most, length = getattr(length, "ceiling", length), select(begin + x.shape[axis] < 0, 0, length)
                if isinstance(length, Size) and length.traced:
                    length.ceiling = most
            x = window(x, axis, first, length, step)
        else:
            if not (holds(entry < x.shape[axis]) and holds(-entry <= x.shape[axis])):
                raise IndexError(f"index {entry} is outside an axis of {x.shape[axis]} elements")
            x = window(x, axis, select(entry < 0, entry + x.shape[axis], entry), 1)
            x = padded(jnp.squeeze(raw(x), axis), (*x.shape[:axis], *x.shape[axis + 1 :]))
            continue
        axis += 1
    return x
