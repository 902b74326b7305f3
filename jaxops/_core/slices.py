"""Cutting pieces out of an axis, with bounds that may be run-time sizes."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.padded import Tensor
from jaxops._core.padding import on_device, padded, raw, refit, replace, reserve, with_pads
from jaxops._core.shapes import clamped_range, slice_extent
from jaxops._core.size import Dim, Number, Size, resolved


def static_slice(data: Array, axis: int, start: int, stop: int, stride: int) -> Array:
    """The `clamped_range` of one axis of a plain array."""
    if not all(isinstance(each, int) for each in (data.shape[axis], start, stop)):  # symbolic, under jax.export
        to_the_end = isinstance(stop, int) and stop * (1 if stride > 0 else -1) >= np.iinfo(np.int32).max
        return data[(slice(None),) * axis + (slice(start, None if to_the_end else stop, stride),)]
    picked = clamped_range(data.shape[axis], start, stop, stride)
    if len(picked) < 2:
        first = picked[0] if picked else 0
        return lax.slice_in_dim(data, first, first + len(picked), axis=axis)
    if stride > 0:
        return lax.slice_in_dim(data, picked[0], picked[-1] + 1, stride, axis)
    return lax.rev(lax.slice_in_dim(data, picked[-1], picked[0] + 1, -stride, axis), [axis])


def window(x: Tensor, axis: int, first: Dim, length: Dim, step: Dim = 1) -> Tensor:
    """`length` elements of `axis`, `step` apart from `first`. The caller makes sure that they exist."""
    data, first, step = jnp.asarray(raw(x)), resolved(first), resolved(step)
    room = data.shape[axis]
    if isinstance(first, Size) or isinstance(step, Size):
        length, capacity = reserve(length, room)
        if isinstance(length, int) and isinstance(step, int) and step == 1:
            data = lax.dynamic_slice_in_dim(data, on_device(first), length, axis)
        else:
            places = on_device(first, int) + on_device(step, int) * jnp.arange(capacity)
            data = jnp.take(data, places, axis, mode="clip")
    else:
        data = static_slice(data, axis % data.ndim, first, room if step > 0 else -room - 1, step)
        length, capacity = (
            (length, room) if resolved(length) is resolved(x.shape[axis]) else reserve(length, data.shape[axis])
        )
        data = refit(data, replace(data.shape, axis, capacity))
    return padded(data, replace(x.shape, axis, length))


def shifted(
    data: Array, axis: int, start: Dim | Array, length: int, value: ArrayLike = 0, reach: tuple[int, int] | None = None
) -> Array:
    """`length` elements of `axis` from `start` on, with `value` for those that lie outside.

    `reach` says how far they can lie before and after the axis, if that is known.
    """
    before, after = (length, length) if reach is None else reach
    after = max(after, length - before - data.shape[axis])
    data = with_pads(data, replace([(0, 0)] * data.ndim, axis, (before, after)), value) if before or after else data
    return lax.dynamic_slice_in_dim(data, on_device(start + before), length, axis, allow_negative_indices=False)


def sliced_extent(x: Tensor, axis: int, begin: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    """`slice_extent` on one axis of `x`."""
    require_nonzero(step, "a slice's step")
    size = resolved(x.shape[axis])
    first, length = slice_extent(size, begin, end, step)
    if not (isinstance(length, Size) and length.traced) or length is size or length.ceiling is None:
        return first, length
    if isinstance(begin, int) and isinstance(end, int) and isinstance(step, int):
        # A slice such as [-3:4] is longest before its axis is full. Its length turns where a bound enters the axis.
        turns = {min(turn + near, raw(x).shape[axis]) for turn in (abs(begin), abs(end)) for near in (0, 1)}
        length.ceiling = max(length.ceiling, *(len(clamped_range(each, begin, end, step)) for each in turns))
    return first, length


def require_nonzero(step: Number, what: str) -> None:
    if isinstance(step, Size) and step.traced:
        step.tape.guard(step != 0, True)
    elif step == 0:
        raise ValueError(f"{what} cannot be zero")
