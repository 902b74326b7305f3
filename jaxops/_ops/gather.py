"""Reading elements and slices by index."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.axes import normalize_axis
from jaxops._core.jit import also_padded, operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, fill, match, on_device, padded, positions, raw, replace
from jaxops._core.rules import aware
from jaxops._core.shapes import Shape
from jaxops._kernels.cpu import indexing
from jaxops._ops.indices import (
    as_indices,
    covering,
    element_positions,
    normalize_indices,
    signed,
    true_indices,
    true_tuples,
    tuple_positions,
)


@also_padded
def gather(data: ArrayLike, indices: ArrayLike, *, axis: int = 0) -> Array:
    """Pick slices of `data` along `axis`. Negative indices count from the end.

    An index out of range gives NaN, or zero in a type that has no NaN.

    >>> jaxops.gather(jnp.array([10, 20, 30]), jnp.array([-1, 0]))
    Array([30, 10], dtype=int32)
    """
    return _gather(data, as_indices(indices), axis=axis)


@also_padded
def gather_elements(data: ArrayLike, indices: ArrayLike, *, axis: int = 0) -> Array:
    """Pick one element for each index: for axis 1, `result[i, j] = data[i, indices[i, j]]`.

    `indices` has the rank of `data`, and may be smaller on the other axes. Negative indices count from the end.
    An index out of range gives NaN, or zero in a type that has no NaN.

    >>> jaxops.gather_elements(jnp.array([[1, 2], [3, 4]]), jnp.array([[-1], [0]]), axis=1)
    Array([[2],
           [3]], dtype=int32)
    """
    return _gather_elements(data, as_indices(indices), axis=axis)


@also_padded
def gather_nd(data: ArrayLike, indices: ArrayLike, *, batch_dims: int = 0) -> Array:
    """Pick the element or slice that each tuple in the last axis of `indices` names.

    The first `batch_dims` axes of both are a batch. Negative indices count from the end.
    An index out of range gives NaN, or zero in a type that has no NaN.

    >>> jaxops.gather_nd(jnp.array([[1, 2], [3, 4]]), jnp.array([[0, -1], [1, 0]]))
    Array([2, 3], dtype=int32)
    """
    return _gather_nd(data, as_indices(indices), batch_dims=batch_dims)


def look_up(table: TensorLike, indices: TensorLike, *, axis: int = 0) -> Tensor:
    """`gather` for indices that cannot be negative, such as token ids or positions.

    A negative index is out of range like one that is too large. Both give NaN, or the fill value of `jnp.take`.

    >>> jaxops.look_up(jnp.array([10.0, 20.0]), jnp.array([1, -1]))
    Array([20., nan], dtype=float32)
    """
    return _look_up(table, as_indices(indices), axis=axis)


@operator("axis", padding=aware)
def _look_up(table: TensorLike, indices: Tensor, *, axis: int) -> Tensor:
    table = as_tensor(table)
    axis, rows = normalize_axis(axis, table.ndim), signed(jnp.asarray(fill(indices, 0)))
    rows = jnp.where((rows >= 0) & (rows < on_device(table.shape[axis])), rows, raw(table).shape[axis])
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    return padded(jnp.take(raw(table), rows, axis, mode="fill"), shape)


def _gather_rule(plain: Callable[..., Array], data: TensorLike, indices: TensorLike, *, axis: int) -> Tensor:
    data, indices = as_tensor(data), as_tensor(indices)
    axis = normalize_axis(axis, data.ndim)
    result = plain(raw(data), true_indices(indices, data.shape[axis]), axis=axis)
    return padded(result, (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))


@operator("axis", padding=_gather_rule)
def _gather(data: ArrayLike, indices: Array, *, axis: int) -> Array:
    data = jnp.asarray(data)
    axis = normalize_axis(axis, data.ndim)
    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])

    def definition(data: Array, indices: Array) -> Array:
        return take(data, normalize_indices(indices, data.shape[axis]), axis)

    if axis < data.ndim - 1 and indexing.suits(data, indices, shape):
        return indexing.gather_slices(data, indices, range(axis, axis + 1), shape, definition)
    return definition(data, indices)


def _elements_rule(plain: Callable[..., Array], data: TensorLike, indices: TensorLike, *, axis: int) -> Tensor:
    data, indices = as_tensor(data), as_tensor(indices)
    axis = normalize_axis(axis, data.ndim)
    source = covering(data, indices, axis)
    return padded(plain(source, true_indices(indices, data.shape[axis]), axis=axis), indices.shape)


@operator("axis", padding=_elements_rule)
def _gather_elements(data: ArrayLike, indices: Array, *, axis: int) -> Array:
    data = jnp.asarray(data)
    axis = normalize_axis(axis, data.ndim)

    def definition(data: Array, indices: Array) -> Array:
        # One flat position fuses into the gather, where XLA would store a coordinate for each axis.
        return take(data.ravel(), element_positions(indices, data.shape, axis), 0)

    others = [(*each.shape[:axis], each.ndim, *each.shape[axis + 1 :]) for each in (data, indices)]
    if indexing.suits(data, indices, indices.shape) and others[0] == others[1]:
        return indexing.gather_elements(data, indices, axis, definition)
    return definition(data, indices)


def _nd_rule(plain: Callable[..., Array], data: TensorLike, indices: TensorLike, *, batch_dims: int) -> Tensor:
    data, indices = as_tensor(data), as_tensor(indices)
    depth = Shape(data.shape).tuple_depth(indices.shape, batch_dims)
    for axis in range(batch_dims):
        data, indices = match((data, axis), (indices, axis))
    result = plain(raw(data), true_tuples(indices, data.shape[batch_dims:depth]), batch_dims=batch_dims)
    return padded(result, indices.shape[:-1] + data.shape[depth:])


@operator("batch_dims", padding=_nd_rule)
def _gather_nd(data: ArrayLike, indices: Array, *, batch_dims: int) -> Array:
    data = jnp.asarray(data)
    depth = Shape(data.shape).tuple_depth(indices.shape, batch_dims)
    shape = (*indices.shape[:-1], *data.shape[depth:])

    def definition(data: Array, indices: Array) -> Array:
        rows = data.reshape(math.prod(data.shape[:depth]), *data.shape[depth:])
        return take(rows, tuple_positions(indices, data.shape[:depth], batch_dims), 0)

    if not batch_dims and indexing.suits(data, indices, shape):
        return indexing.gather_slices(data, indices, range(depth), shape, definition)
    return definition(data, indices)


@operator("batch_axis", "time_axis", padding=aware)
def reverse_sequence(x: TensorLike, lengths: TensorLike, *, batch_axis: int = 0, time_axis: int = 1) -> Tensor:
    """Reverse the first `lengths[i]` steps of each sequence `i`, and keep the rest. The two axes are the first two.

    >>> jaxops.reverse_sequence(jnp.array([[1, 2, 3], [4, 5, 6]]), jnp.array([2, 3]))
    Array([[2, 1, 3],
           [6, 5, 4]], dtype=int32)
    """
    x, lengths = as_tensor(x), as_tensor(lengths)
    if {batch_axis, time_axis} != {0, 1}:
        raise ValueError(f"one of batch_axis and time_axis must be 0 and the other 1, got {batch_axis} and {time_axis}")
    if x.ndim < 2 or lengths.ndim != 1:
        raise ValueError(f"x must have 2 dimensions or more, and the lengths 1, got {x.ndim} and {lengths.ndim}")
    x, lengths = match((x, batch_axis), (lengths, 0))
    capacities = raw(x).shape[:2]
    counts = fill(lengths, 0).reshape(replace(capacities, time_axis, 1))
    step, sequence = positions(capacities[time_axis], time_axis, 2), positions(capacities[batch_axis], batch_axis, 2)
    source = true_indices(jnp.where(step < counts, counts - 1 - step, step), x.shape[time_axis])
    pairs = jnp.stack(jnp.broadcast_arrays(*replace((sequence, sequence), time_axis, source)), -1)
    return padded(gather_nd(raw(x), pairs), x.shape)


def take(data: Array, positions: Array, axis: int, fill: ArrayLike | None = None) -> Array:
    """The slices of `data` at `positions`, which are not negative. Those past the end hold `fill`, by default NaN."""
    if fill is None:
        fill = math.nan if jnp.issubdtype(data.dtype, jnp.inexact) else 0
    before, after = data.shape[:axis], data.shape[axis + 1 :]
    shape = (*before, *positions.shape, *after)
    missing = jnp.full(shape, fill, data.dtype)
    if 0 in (*data.shape, *positions.shape):
        return missing
    own_axes = range(axis, axis + positions.ndim)
    numbers = lax.GatherDimensionNumbers(tuple(at for at in range(len(shape)) if at not in own_axes), (axis,), (axis,))
    picked = lax.gather(data, positions[..., None], numbers, (*before, 1, *after), mode="clip")
    return lax.select(lax.broadcast_in_dim(positions < data.shape[axis], shape, own_axes), picked, missing)
