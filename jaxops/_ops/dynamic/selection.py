"""Keeping what a mask selects."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.axes import normalize_axis
from jaxops._core.jit import operator
from jaxops._core.padded import Padded, Tensor, TensorLike
from jaxops._core.padding import as_tensor, fill, padded, raw, refit, replace
from jaxops._core.rules import aware
from jaxops._kernels.cpu import indexing
from jaxops._ops.dynamic.define import Capacity, dynamic_operator, inheriting, off_tape
from jaxops._ops.gather import take
from jaxops._ops.indices import position_dtype
from jaxops._ops.rearranging import reshape

_WORD = 32


def nonzero(x: TensorLike, *, capacity: Capacity = None) -> Padded:
    """The coordinates of the elements that are not zero, in row-major order, with shape [x.ndim, count].

    Under `jit` the capacity is `x.size` unless one is given. The padding holds zeros.

    >>> jaxops.nonzero(jnp.array([[0, 5], [7, 0]])).trim()
    Array([[0, 1],
           [1, 0]], dtype=int32)
    """
    mask = as_mask(x)
    return inheriting(_nonzero(fill(mask, 0), capacity=capacity), (None, None), mask)


def compress(data: TensorLike, condition: TensorLike, *, axis: int | None = None, capacity: Capacity = None) -> Padded:
    """The slices along `axis` for which the vector `condition` is true. Without an axis, `data` is flattened.

    `condition` may be shorter than the axis, but not longer. Under `jit` the capacity is its length unless one
    is given.

    >>> jaxops.compress(jnp.array([1, 2, 3]), jnp.array([True, False, True])).trim()
    Array([1, 3], dtype=int32)
    """
    x, mask = off_tape(reshape(data, -1) if axis is None else data), as_mask(condition)
    axis = normalize_axis(axis or 0, x.ndim)
    too_long = mask.ndim != 1 or mask.shape[0] > x.shape[axis]
    if too_long is True:
        raise ValueError(f"condition must be a vector of at most {x.shape[axis]}, got shape {mask.shape}")
    flags = fill(mask, 0) if too_long is False else refit(fill(mask, 0), [min(len(raw(mask)), raw(x).shape[axis])])
    kept = _compress(raw(x), flags, axis=axis, capacity=capacity)
    return inheriting(kept, replace(x.shape, axis, None), x, mask, invalid=too_long)


def as_mask(x: TensorLike) -> Tensor:
    """An array that is zero where `x` is. Host values are compared first, as narrowing to 32 bits can make a zero."""
    return off_tape(x != 0 if isinstance(x, (np.ndarray, np.generic)) else x)


def _count(x: Array) -> Array:
    return jnp.sum(x.astype(bool), dtype=position_dtype(x.size))


@dynamic_operator(lambda x: (x.ndim, _count(x)), bound=lambda x: (x.ndim, x.size))
def _nonzero(x: Array, *, capacity: tuple[int, int]) -> Array:
    positions, _ = true_positions(x.astype(bool).ravel(), capacity[1])
    return unravel(positions, x.shape)


@dynamic_operator(
    lambda data, condition, *, axis: replace(data.shape, axis, _count(condition)),
    bound=lambda data, condition, *, axis: replace(data.shape, axis, condition.size),
)
def _compress(data: Array, condition: Array, *, axis: int, capacity: tuple[int, ...]) -> Array:
    positions, _ = true_positions(condition.astype(bool), capacity[axis], fill=data.shape[axis])
    return take(data, positions, axis, fill=0)


def true_positions(mask: Array, capacity: int, fill: int = 0) -> tuple[Array, Array]:
    """The first `capacity` positions at which the vector `mask` is true, then `fill`; and how many there are."""
    return indexing.true_positions(mask, capacity, fill, lambda mask: _true_positions(mask, capacity, fill))


def _true_positions(mask: Array, capacity: int, fill: int) -> tuple[Array, Array]:
    dtype, words = position_dtype(mask.size + _WORD), -(-mask.size // _WORD)
    # A cumulative sum is slow in XLA, so it runs over words, and a population count does the rest.
    bits = jnp.pad(mask, (0, words * _WORD - mask.size)).reshape(words, _WORD)
    bit = jnp.left_shift(np.uint32(1), lax.broadcasted_iota(np.uint32, (1, _WORD), 1))
    packed = jnp.sum(jnp.where(bits, bit, 0), axis=1, keepdims=True, dtype=np.uint32)
    counts = lax.population_count(packed).astype(dtype)
    rank = jnp.cumsum(counts, axis=0, dtype=dtype) - counts + lax.population_count(packed & (bit - 1)).astype(dtype)
    # The rest go to a spare slot: dropping them would be a branch that a CPU cannot predict.
    slots = jnp.where(bits, jnp.minimum(rank, capacity), capacity).ravel()
    positions = jnp.full(capacity + 1, fill, dtype).at[slots].set(lax.iota(dtype, slots.size), mode="promise_in_bounds")
    return positions[:capacity], counts.sum(dtype=dtype)


@operator(padding=aware)
def unravel_index(positions: TensorLike, shape: Sequence[int | Array]) -> Tensor:
    """The coordinates of flat `positions` in `shape`, with one row for each axis, as `nonzero` gives them.

    The sizes may be traced. A position must be in range.

    >>> jaxops.unravel_index(jnp.array([1, 5]), (2, 3))
    Array([[0, 1],
           [1, 2]], dtype=int32)
    """
    positions = as_tensor(positions)
    return padded(unravel(raw(positions), shape), (len(shape), *positions.shape))


def unravel(positions: Array, shape: Sequence[int | Array]) -> Array:
    """The coordinates of flat `positions` in `shape`, one row for each axis."""
    if not len(shape) or (all(isinstance(size, int) for size in shape) and not math.prod(shape)):
        return jnp.zeros((len(shape), *positions.shape), int)
    rows = []
    for size in shape[:0:-1]:
        size = jnp.maximum(jnp.asarray(size).astype(positions.dtype), 1)
        rows.append(lax.rem(positions, size))
        positions = lax.div(positions, size)
    return jnp.stack([positions, *rows[::-1]]).astype(int)
