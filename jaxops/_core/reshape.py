"""Reshaping and joining padded arrays, which moves real elements past the padding."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.padded import Tensor
from jaxops._core.padding import match, on_device, on_device_together, padded, raw, refit, replace, reserve
from jaxops._core.size import Dim, NeedsExact, Size, equal, hint, is_one, resolved

_MOST_UPDATES = 8  # XLA computes each one's offset afresh, so the program grows with the square of their number


def reshape_padded(x: Tensor, sizes: Sequence[Dim]) -> Tensor:
    """`x` with its real elements, in order, in the shape `sizes`."""
    old, new = [list(map(resolved, each)) for each in (x.shape, sizes)]
    if not any(isinstance(size, Size) for size in (*old, *new)):
        return jnp.reshape(raw(padded(raw(x), old)), new)
    new = [reserve(size)[0] if hint(size) is None else size for size in new]
    if 0 in map(hint, (*old, *new)):
        if not (equal(math.prod(old), 0) and equal(math.prod(new), 0)):
            raise NeedsExact(*old, *new)
        reserved = [reserve(size) for size in new]
        return padded(jnp.zeros([capacity for _, capacity in reserved], x.dtype), [size for size, _ in reserved])
    data = raw(padded(raw(x), old))
    done: list[Dim] = []
    for before, after in _groups(old, new):
        data, after = _regroup(data, len(done), before, after)
        done += after
    return padded(data, done)


def _groups(old: list[Dim], new: list[Dim]) -> Iterator[tuple[list[Dim], list[Dim]]]:
    """The shortest runs of old and new axes that hold equally many elements."""
    old, new = list(old), list(new)
    while old or new:
        if new and is_one(new[0]):
            yield [], [new.pop(0)]
        elif old and is_one(old[0]):
            yield [old.pop(0)], []
        else:
            before, after = old[:1], new[:1]
            while (have := math.prod(map(hint, before))) != (want := math.prod(map(hint, after))):
                run, source = (before, old) if have < want else (after, new)
                if len(run) == len(source):
                    raise NeedsExact(*old, *new)
                run.append(source[len(run)])
            if not equal(math.prod(before), math.prod(after)):
                raise NeedsExact(*old, *new)
            del old[: len(before)], new[: len(after)]
            yield before, after


def _regroup(data: Array, axis: int, before: list[Dim], after: list[Dim]) -> tuple[Array, list[Dim]]:
    """Turn the axes `before`, which start at `axis`, into the axes `after`."""
    end = axis + len(before)
    head, capacities, tail = data.shape[:axis], data.shape[axis:end], data.shape[end:]
    if len(before) == len(after) == 1:
        return data, before if isinstance(after[0], Size) else after
    flat = data.reshape(*head, math.prod(capacities), *tail)
    if any(isinstance(size, Size) for size in before[1:]):  # padding lies between the rows: close it up
        places = _offsets(jnp.arange(flat.shape[axis]), map(on_device, before), capacities)
        flat = jnp.take(flat, places, axis, mode="clip")
    shape = [size for size in after[1:] if not isinstance(size, Size)]
    if len(shape) == len(after[1:]):
        if after:
            shape.insert(0, flat.shape[axis] // math.prod(shape) if isinstance(after[0], Size) else after[0])
        return refit(flat, replace(flat.shape, axis, math.prod(shape))).reshape(*head, *shape, *tail), after
    after, shape = map(list, zip(*map(reserve, after), strict=True))
    spread = _offsets(jnp.arange(math.prod(shape)), shape, map(on_device, after))
    return jnp.take(flat, spread, axis, mode="clip").reshape(*head, *shape, *tail), after


def _offsets(position: Array, radices: Iterable[ArrayLike], extents: Iterable[ArrayLike]) -> Array:
    """Read `position` as coordinates in a box of `radices`, and give their offset in a box of `extents`."""
    offset: ArrayLike = 0
    stride: ArrayLike = 1
    for radix, extent in reversed(list(zip(radices, extents, strict=True))):
        position, coordinate = jnp.divmod(position, jnp.maximum(radix, 1))
        offset, stride = offset + coordinate * stride, stride * extent
    return jnp.asarray(offset)


def closed_up(arrays: Sequence[Array], sizes: Array, *, axis: int) -> Array:
    """The first `sizes[i]` slices of each array, joined along `axis`, with room for all."""
    if len(arrays) <= _MOST_UPDATES:
        data, start = refit(arrays[0], replace(arrays[0].shape, axis, sum(x.shape[axis] for x in arrays))), sizes[0]
        for at, x in enumerate(arrays[1:], 1):
            data, start = lax.dynamic_update_slice_in_dim(data, x, start, axis), start + sizes[at]
        return data
    data, gaps = jnp.concatenate(arrays, axis), np.array([x.shape[axis] for x in arrays], np.int32) - sizes
    places = jnp.arange(data.shape[axis], dtype=np.int32)
    owners = jnp.searchsorted(jnp.cumsum(sizes), places, side="right")
    skipped = jnp.take(jnp.cumsum(gaps) - gaps, owners, mode="clip")
    return jnp.take(data, places + skipped, axis, mode="clip")


def concatenate_padded(
    arrays: Sequence[Tensor],
    axis: int,
    join: Callable[[Sequence[Array], int], Array],
    close_up: Callable[..., Array],
) -> Tensor:
    """Join arrays along `axis`, each starting where the last one's real elements end.

    `join` joins plain arrays, and `close_up` does what `closed_up` does.
    """
    arrays = list(arrays)
    if len({x.ndim for x in arrays}) > 1:
        raise ValueError("the inputs differ in rank")
    for other in range(arrays[0].ndim):
        if other != axis:
            arrays = match(*((x, other) for x in arrays))
    sizes, parts = [x.shape[axis] for x in arrays], [raw(x) for x in arrays]
    shape = replace(arrays[0].shape, axis, sum(sizes))
    gapless = next((at + 1 for at, size in enumerate(sizes) if isinstance(size, Size)), len(sizes))
    data = join(parts[:gapless], axis)
    if gapless < len(parts):
        data = close_up(
            [data, *parts[gapless:]], on_device_together([sum(sizes[:gapless]), *sizes[gapless:]]), axis=axis
        )
    return padded(data, shape)
