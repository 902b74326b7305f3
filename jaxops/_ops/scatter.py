"""Writing elements and slices by index."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.axes import normalize_axis
from jaxops._core.choices import check_choice
from jaxops._core.jit import also_padded, operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import (
    as_tensor,
    fill,
    is_padded,
    match,
    on_device,
    padded,
    raw,
    refit,
    require_at_most,
    valid,
)
from jaxops._core.rules import aware
from jaxops._core.shapes import Shape
from jaxops._kernels.cpu import indexing
from jaxops._ops.gather import take
from jaxops._ops.indices import (
    as_indices,
    covering,
    element_positions,
    outside,
    signed,
    true_indices,
    true_tuples,
    tuple_positions,
)

_REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")


@also_padded
def scatter_elements(
    data: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, axis: int = 0, reduction: str = "none"
) -> Array:
    """A copy of `data` with one update for each index: for axis 1, `result[i, indices[i, j]] = updates[i, j]`.

    Negative indices count from the end, and an update whose index is out of range is dropped. `reduction` is
    "add", "mul", "max", "min" or "mean" to combine the old element with all its updates; an integer mean rounds
    down. With "none" an update replaces the element, and which of several wins is unspecified.

    >>> jaxops.scatter_elements(jnp.array([1, 1, 1]), jnp.array([-1, 2]), jnp.array([10, 20]), reduction="add")
    Array([ 1,  1, 31], dtype=int32)
    """
    return _scatter_elements(data, as_indices(indices), updates, axis=axis, reduction=reduction)


@also_padded
def scatter_nd(data: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, reduction: str = "none") -> Array:
    """A copy of `data` with an update to the element or slice that each tuple in the last axis of `indices` names.

    Indices and `reduction` mean what they do in `scatter_elements`.

    >>> jaxops.scatter_nd(jnp.zeros((2, 2), int), jnp.array([[-1]]), jnp.array([[5, 6]]))
    Array([[0, 0],
           [5, 6]], dtype=int32)
    """
    return _scatter_nd(data, as_indices(indices), updates, reduction=reduction)


def _without_padding(picks: Array, indices: Tensor) -> Array:
    """`picks` with the padding of `indices` out of range, so that its updates are dropped."""
    return jnp.where(valid(indices), wide := signed(picks), outside(wide.dtype)) if is_padded(indices) else picks


def _elements_rule(plain: Callable[..., Array], *inputs: TensorLike, axis: int, reduction: str) -> Tensor:
    data, indices, updates = map(as_tensor, inputs)
    axis = normalize_axis(axis, data.ndim)
    if updates.ndim != indices.ndim:
        raise ValueError(f"updates must have {indices.ndim} dimensions, as indices do, got {updates.ndim}")
    for each in range(indices.ndim):
        indices, updates = match((indices, each), (updates, each))
    target, picks = covering(data, indices, axis), _without_padding(true_indices(indices, data.shape[axis]), indices)
    result = plain(target, picks, raw(updates), axis=axis, reduction=reduction)
    return padded(refit(result, raw(data).shape), data.shape)


@operator("axis", "reduction", padding=_elements_rule)
def _scatter_elements(data: ArrayLike, indices: Array, updates: ArrayLike, *, axis: int, reduction: str) -> Array:
    data, updates = jnp.asarray(data), jnp.asarray(updates)
    if updates.shape != indices.shape:
        raise ValueError(f"updates must have the shape of indices, {indices.shape}, got {updates.shape}")
    positions = element_positions(indices, data.shape, normalize_axis(axis, data.ndim))
    return _put(data.ravel(), positions.ravel(), updates.ravel(), reduction).reshape(data.shape)


def _nd_rule(plain: Callable[..., Array], *inputs: TensorLike, reduction: str) -> Tensor:
    data, indices, updates = map(as_tensor, inputs)
    depth, lead = Shape(data.shape).tuple_depth(indices.shape), indices.ndim - 1
    if updates.ndim != lead + data.ndim - depth:
        raise ValueError(f"updates must have shape {indices.shape[:-1] + data.shape[depth:]}, got {updates.shape}")
    for axis in range(lead):
        indices, updates = match((indices, axis), (updates, axis))
    for axis in range(depth - data.ndim, 0):
        data, updates = match((data, axis), (updates, axis))
    picks = _without_padding(true_tuples(indices, data.shape[:depth]), indices)
    return padded(plain(raw(data), picks, raw(updates), reduction=reduction), data.shape)


@operator("reduction", padding=_nd_rule)
def _scatter_nd(data: ArrayLike, indices: Array, updates: ArrayLike, *, reduction: str) -> Array:
    data, updates = jnp.asarray(data), jnp.asarray(updates)
    depth = Shape(data.shape).tuple_depth(indices.shape)
    row = data.shape[depth:]
    if updates.shape != indices.shape[:-1] + row:
        raise ValueError(f"updates must have shape {indices.shape[:-1] + row}, got {updates.shape}")
    positions = tuple_positions(indices, data.shape[:depth]).ravel()
    rows = data.reshape(math.prod(data.shape[:depth]), *row)
    return _put(rows, positions, updates.reshape(positions.size, *row), reduction).reshape(data.shape)


@operator("axis", "circular", padding=aware)
def scatter_steps(
    cache: TensorLike, update: TensorLike, starts: TensorLike | None = None, *, axis: int = 1, circular: bool = False
) -> Tensor:
    """A copy of `cache` in which each sample `i` has `update[i]` written along `axis`, from `starts[i]` or else from 0.

    Steps that do not fit are dropped, or if `circular` go on at the start of the axis.

    >>> jaxops.scatter_steps(jnp.zeros((1, 4), int), jnp.array([[1, 2]]), jnp.array([3]), circular=True)
    Array([[2, 0, 0, 1]], dtype=int32)
    """
    cache, update = as_tensor(cache), as_tensor(update)
    if (axis := normalize_axis(axis, cache.ndim)) == 0:
        raise ValueError("axis cannot be 0, which is the batch")
    starts = padded(jnp.zeros(raw(cache).shape[:1], int), cache.shape[:1]) if starts is None else as_tensor(starts)
    if update.ndim != cache.ndim or starts.ndim != 1:
        raise ValueError(f"update must have {cache.ndim} dimensions, as the cache does, and the write indices 1")
    cache, update, starts = match((cache, 0), (update, 0), (starts, 0))
    for other in range(1, cache.ndim):
        if other != axis:
            cache, update = match((cache, other), (update, other))
    require_at_most(update.shape[axis], cache.shape[axis], "{value} updates do not fit a cache of {limit}")
    first, room, length = fill(starts, 0), on_device(cache.shape[axis], int), on_device(update.shape[axis], int)
    step = jnp.arange(raw(update).shape[axis])[None]
    if circular:
        places = (first[:, None] % jnp.maximum(room, 1) + step) % jnp.maximum(room, 1)
    else:
        places = jnp.clip(first, -length, room)[:, None] + step
    places = jnp.where((step < length) & (places >= 0), places, raw(cache).shape[axis])
    where = (jnp.arange(first.size, dtype=np.int32)[:, None], *[slice(None)] * (axis - 1), places)
    return padded(raw(cache).at[where].set(jnp.moveaxis(raw(update), axis, 1), mode="drop"), cache.shape)


def _put(rows: Array, positions: Array, updates: Array, reduction: str) -> Array:
    check_choice("reduction", reduction, _REDUCTIONS)
    dtype, inexact = rows.dtype, jnp.issubdtype(rows.dtype, jnp.inexact)
    if jnp.issubdtype(updates.dtype, jnp.inexact) and not inexact:
        raise ValueError(f"updates must fit the type of data, {dtype}, got {updates.dtype}")
    if dtype.kind == "b":
        if reduction == "mean":
            raise ValueError("reduction 'mean' needs numbers, got bool")
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    if 0 in (*rows.shape, *updates.shape):
        return rows
    if inexact and dtype.itemsize < 4 and reduction in ("add", "mul", "mean"):
        rows = rows.astype(np.float32)
    updates = updates.astype(rows.dtype)
    if reduction == "mean":
        return _mean(rows, positions, updates).astype(dtype)
    if reduction == "mul":
        return _product(rows, positions, updates).astype(dtype)
    if reduction == "none":
        return indexing.scatter_rows(rows, positions, updates, functools.partial(_scatter, lax.scatter))
    combine = {"add": lax.scatter_add, "max": lax.scatter_max, "min": lax.scatter_min}
    return _scatter(combine[reduction], rows, positions, updates).astype(dtype)


def _scatter(combine: Callable[..., Array], rows: Array, positions: Array, updates: Array) -> Array:
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, rows.ndim)), (0,), (0,))
    return combine(rows, positions[:, None], updates, numbers, mode="drop")


@jax.custom_jvp
def _product(rows: Array, positions: Array, updates: Array) -> Array:
    return _scatter(lax.scatter_mul, rows, positions, updates)


@_product.defjvp
def _product_jvp(primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]) -> tuple[Array, Array]:
    """JAX's own rule refuses repeated positions."""
    rows, positions, updates = primals
    is_zero = (updates == 0).astype(np.int32)
    factors = jnp.where(updates == 0, 1, updates)
    zeros = _scatter(lax.scatter_add, jnp.zeros(rows.shape, np.int32), positions, is_zero)
    nonzero_product = _product(jnp.ones_like(rows), positions, factors)
    no_other_zero = take(zeros, positions, 0) == is_zero
    others = jnp.where(no_other_zero, take(nonzero_product, positions, 0, fill=0) / factors, 0)
    change = _scatter(lax.scatter_add, jnp.zeros_like(rows), positions, tangents[2] * others)
    return _product(*primals), tangents[0] * jnp.where(zeros > 0, 0, nonzero_product) + rows * change


def _mean(rows: Array, positions: Array, updates: Array) -> Array:
    """Terms are divided before they are added wherever the sum would overflow and the mean would not."""
    if not jnp.issubdtype(rows.dtype, jnp.inexact):
        wide = jax.dtypes.canonicalize_dtype(np.uint64 if rows.dtype.kind == "u" else np.int64)
        rows, updates = rows.astype(wide), updates.astype(wide)
    ones = jnp.ones(positions.shape, np.int32)
    count = _scatter(lax.scatter_add, jnp.ones(rows.shape[0], np.int32), positions, ones)
    count = lax.broadcast_in_dim(count.astype(rows.dtype), rows.shape, [0])
    shares = take(count, positions, 0, fill=1)
    of_quotients = _scatter(lax.scatter_add, lax.div(rows, count), positions, lax.div(updates, shares))
    if jnp.issubdtype(rows.dtype, jnp.inexact):
        total = _scatter(lax.scatter_add, rows, positions, updates)
        return jnp.where(jnp.isfinite(total), total / count, of_quotients)
    return of_quotients + _scatter(lax.scatter_add, lax.rem(rows, count), positions, lax.rem(updates, shares)) // count
