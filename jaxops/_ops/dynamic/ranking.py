"""The largest or smallest elements along an axis."""

import functools
import math
from collections.abc import Callable
from typing import cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.axes import normalize_axis
from jaxops._core.jit import operator
from jaxops._core.padded import Padded, Tensor, TensorLike
from jaxops._core.padding import as_tensor, fill, is_padded, padded, raw, refit, replace, require_at_most, reserve
from jaxops._core.size import Dim, Size
from jaxops._kernels.cpu import indexing
from jaxops._ops.dynamic.define import Capacity, concrete, dynamic_operator, inheriting, off_tape
from jaxops._ops.gather import gather_elements
from jaxops._ops.indices import as_indices, signed

_SMALLEST_BLOCK = 16


@overload
def top_k(x: ArrayLike, k: int, *, axis: int = -1, largest: bool = True) -> tuple[Array, Array]: ...
@overload
def top_k(
    x: TensorLike, k: Array | np.ndarray, *, axis: int = -1, largest: bool = True, capacity: Capacity = None
) -> tuple[Padded, Padded]: ...
@overload
def top_k(x: TensorLike, k: Dim, *, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]: ...
def top_k(
    x: TensorLike, k: Dim | ArrayLike, *, axis: int = -1, largest: bool = True, capacity: Capacity = None
) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along `axis`, in order, and their indices.

    Of equal elements the one with the lower index comes first. +0 equals -0, and NaN is larger than any number.

    An integer `k` is static, and gives arrays. A scalar array gives `Padded`, whose capacity under `jit` is the
    whole axis unless one is given. A `k` outside the axis is a `ValueError`, or if traced an overflow. For at
    most `n` elements of a padded axis, pass `jnp.minimum(n, x.shape[axis])` and `capacity=n`, or inside
    `bucketed` just `min(n, x.shape[axis])`.

    >>> jaxops.top_k(jnp.array([3, 9, 3, 1]), 2)
    (Array([9, 3], dtype=int32), Array([1, 0], dtype=int32))
    >>> jaxops.top_k(jnp.array([3, 9, 3, 1]), jnp.array(1), largest=False)[0].trim()
    Array([1], dtype=int32)
    """
    x = as_tensor(x)
    axis, room = normalize_axis(axis, x.ndim), raw(x).shape[axis]
    is_symbolic = jax.export.is_symbolic_dim(cast(int, k))
    if not (isinstance(k, Size) or is_symbolic):
        if np.ndim(k) or not jnp.issubdtype(jnp.result_type(k), jnp.integer):
            raise ValueError(f"k must be an integer scalar, got {jnp.result_type(k)} of shape {np.shape(k)}")
        if (known := concrete(k)) is not None and not 0 <= known <= room:
            most = size if isinstance(size := x.shape[axis], Size) and not size.traced else room
            raise ValueError(f"k must be between 0 and the {most} elements of axis {axis}, got {known}")
    if is_symbolic or isinstance(k, (int, np.integer, Size)):
        if capacity is not None:
            raise ValueError("an integer k is static and takes no capacity; pass jnp.asarray(k) for a run-time one")
        return _static_top_k(x, k=k, axis=axis, largest=bool(largest))
    x, k = off_tape(x), as_indices(k)
    filled = fill(x, last_in_rank(x.dtype, bool(largest)), [axis]) if is_padded(x, [axis]) else raw(x)
    values, indices = _top_k(filled, k, axis=axis, largest=bool(largest), capacity=capacity)
    if not isinstance(x, Padded):
        return values, indices
    sizes, too_many = replace(x.shape, axis, None), k > x.shape[axis]
    return inheriting(values, sizes, x, invalid=too_many), inheriting(indices, sizes, x, invalid=too_many)


def _top_k_shape(x: Array, k: Array, *, axis: int, largest: bool) -> tuple[int | Array, ...]:
    return replace(x.shape, axis, jnp.where(signed(k) > x.shape[axis], -1, signed(k)))


@dynamic_operator(_top_k_shape, bound=lambda x, k, **options: x.shape)
def _top_k(x: Array, k: Array, *, axis: int, largest: bool, capacity: tuple[int, ...]) -> tuple[Array, Array]:
    values, indices = _static_top_k(x, k=min(capacity[axis], x.shape[axis]), axis=axis, largest=largest)
    return refit(values, capacity), refit(indices, capacity)


def _static_rule(
    plain: Callable[..., tuple[Array, Array]], x: Tensor, *, k: Dim, axis: int, largest: bool
) -> tuple[Tensor, Tensor]:
    require_at_most(k, x.shape[axis], f"k is {{value}}, but axis {axis} has {{limit}} elements")
    count, capacity = reserve(k, raw(x).shape[axis])
    filled = fill(x, last_in_rank(x.dtype, largest), [axis])  # in a tie, padding loses by its index
    values, indices = plain(filled, k=capacity, axis=axis, largest=largest)
    return padded(values, replace(x.shape, axis, count)), padded(indices, replace(x.shape, axis, count))


@operator("k", "axis", "largest", padding=_static_rule)
def _static_top_k(x: Array, *, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    indices = jnp.moveaxis(best_indices(jnp.moveaxis(lax.stop_gradient(x), axis, -1), k, largest), -1, axis)
    return gather_elements(x, indices, axis=axis), indices.astype(int)


def last_in_rank(dtype: DTypeLike, largest: bool) -> ArrayLike:
    """The value that `top_k` prefers to no other."""
    if jnp.issubdtype(dtype, jnp.floating):
        return -math.inf if largest else math.nan
    return np.dtype(dtype).type(jnp.iinfo(dtype).min if largest else jnp.iinfo(dtype).max)


def order_keys(x: Array) -> Array:
    """Integers that compare as `x` does, where both zeros are equal, and all NaNs are equal and largest."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise ValueError(f"{x.dtype} has no order")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(np.int32) if x.dtype.itemsize < 4 else x
    x = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    integer = np.dtype(f"i{x.dtype.itemsize}")
    bits, infinity = lax.bitcast_convert_type(x, integer), np.array(np.inf, x.dtype).view(integer)
    magnitude = bits & np.iinfo(integer).max
    return jnp.where(
        magnitude > infinity, np.array(np.nan, x.dtype).view(integer), jnp.where(bits < 0, -magnitude, bits)
    )


def best_indices(x: Array, k: int, largest: bool) -> Array:
    """The indices of the `k` best elements along the last axis."""
    if k == 0 or x.size == 0:
        return jnp.zeros((*x.shape[:-1], k), np.int32)
    x = x.astype(np.float32) if x.dtype.itemsize < 4 else x  # exact, and XLA's fast path takes nothing else
    return indexing.best_indices(x, k, largest, functools.partial(_best_indices, k=k, largest=largest))


def _best_indices(x: Array, k: int, largest: bool) -> Array:
    floating, size = jnp.issubdtype(x.dtype, jnp.floating), x.shape[-1]

    def keys(values: Array) -> Array:
        ordered = order_keys(values)
        return ordered if largest else -ordered if floating else ~ordered

    def best(ordered: Array, count: int) -> Array:
        if x.dtype == np.float32:
            bits = jnp.where(ordered < 0, -ordered | np.iinfo(np.int32).min, ordered)
            ordered = lax.bitcast_convert_type(bits, np.float32)
        return lax.top_k(ordered, count)[1]

    if (
        not (isinstance(size, int) and isinstance(k, int))
        or (width := 1 << (size // k).bit_length() // 2) < _SMALLEST_BLOCK
    ):
        return best(keys(x), k)
    # The k best elements lie in the k blocks with the best maxima, and maxima vectorise where selection does not.
    widths = [(0, 0)] * (x.ndim - 1) + [(0, -size % width)]
    blocks = jnp.pad(x, widths, constant_values=last_in_rank(x.dtype, largest))
    blocks = blocks.reshape(*x.shape[:-1], -(-size // width), width)
    chosen = jnp.sort(best(keys(blocks).max(-1), k), axis=-1)
    candidates = jnp.take_along_axis(blocks, chosen[..., None], -2, mode="promise_in_bounds")
    block, offset = jnp.divmod(best(keys(candidates).reshape(*x.shape[:-1], k * width), k), width)
    return jnp.take_along_axis(chosen, block, -1, mode="promise_in_bounds") * width + offset
