"""From the indices that a caller gives to positions: counted from the front, and never wrapped or clamped.

A position that is out of range is the largest value of its type, which no axis reaches.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.padded import Padded, Tensor
from jaxops._core.padding import fill, is_padded, on_device, raw, refit, require_at_most
from jaxops._core.size import Dim, Size

_INT32_MAX = np.iinfo(np.int32).max


def as_indices(indices: Any) -> Any:
    """Integers as an argument for `jit`, which would wrap 2**32 + 1 to 1 when 64-bit mode is off. They saturate."""
    if isinstance(indices, (Array, Padded)):
        return indices
    if isinstance(indices, (list, tuple)):
        if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(indices)):
            return jnp.asarray(jax.tree.map(as_indices, indices))
        if not np.size(indices):
            return np.asarray(indices, np.int32)
    indices = np.asarray(indices)
    if indices.dtype.kind not in "iu" or (dtype := jax.dtypes.canonicalize_dtype(indices.dtype)) == indices.dtype:
        return indices
    return indices.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def position_dtype(size: ArrayLike) -> np.dtype:
    """The narrowest type for positions among `size` elements."""
    if not isinstance(size, int) or size < _INT32_MAX:
        return np.dtype(np.int32)
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(f"indexing {size} elements needs 64 bits; turn on JAX's jax_enable_x64 option")
    return np.dtype(np.int64)


def outside(dtype: DTypeLike) -> np.integer:
    """The position that stands for every index out of range."""
    return cast(np.integer, np.dtype(dtype).type(np.iinfo(dtype).max))


def signed(indices: Array) -> Array:
    """Integers of any type as signed ones of 32 bits or more. Those that are too large saturate."""
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise ValueError(f"indices must be integers, got {indices.dtype}")
    if indices.dtype.itemsize < 4:
        return indices.astype(np.int32)
    if indices.dtype.kind == "i":
        return indices
    dtype = np.dtype(f"i{indices.dtype.itemsize}")
    return jnp.minimum(indices, np.iinfo(dtype).max).astype(dtype)


def normalize_indices(indices: Array, size: ArrayLike) -> Array:
    """The positions that `indices` name on an axis of `size`, which may be traced. Negative ones count from the end."""
    indices, dtype = signed(indices), position_dtype(size)
    if indices.dtype.itemsize < dtype.itemsize:
        indices = indices.astype(dtype)
    limit = jnp.asarray(size).astype(indices.dtype)
    # In `lax`, since every gather and scatter has these steps, and `jnp` takes several times as long to trace.
    counted, zero = _from_the_front(indices, limit), indices.dtype.type(0)
    inside, positions = lax.bitwise_and(lax.ge(counted, zero), lax.lt(counted, limit)), counted.astype(dtype)
    return lax.select(inside, positions, lax.full_like(positions, outside(dtype)))


def _from_the_front(indices: Array, size: Array) -> Array:
    return lax.select(lax.lt(indices, indices.dtype.type(0)), lax.add(indices, size), indices)


def flat_positions(coordinates: Sequence[Array], shape: Sequence[int]) -> Array:
    """Positions in a flattened array of `shape`, from one array of positions for each axis, which broadcast."""
    if len(coordinates) == 1:
        return coordinates[0]
    dtype = position_dtype(math.prod(shape))
    flat, inside = jnp.zeros((), dtype), jnp.ones((), bool)
    for coordinate, size in zip(coordinates, shape, strict=True):
        flat, inside = flat * size + coordinate.astype(dtype), inside & (coordinate < size)
    return jnp.where(inside, flat, outside(dtype))


def element_positions(indices: Array, shape: Sequence[int], axis: int) -> Array:
    """Flat positions in `shape`, where `indices` give the coordinate on `axis` and their own place gives the rest."""
    if indices.ndim != len(shape) or any(
        at != axis and size != shape[at] and size > shape[at] for at, size in enumerate(indices.shape)
    ):
        raise ValueError(
            f"indices must have the rank of data, {tuple(shape)}, and be no larger except on axis {axis}, "
            f"got {indices.shape}"
        )
    coordinates = [lax.broadcasted_iota(position_dtype(size), indices.shape, at) for at, size in enumerate(shape)]
    coordinates[axis] = normalize_indices(indices, shape[axis])
    return flat_positions(coordinates, shape)


def tuple_positions(indices: Array, shape: Sequence[int], batch_dims: int = 0) -> Array:
    """Flat positions in `shape`, where the last axis of `indices` holds the coordinates after the batch's."""
    if indices.shape[:batch_dims] != tuple(shape[:batch_dims]):
        raise ValueError(f"indices must start with the batch {tuple(shape[:batch_dims])}, got {indices.shape}")
    rows = indices.shape[:-1]
    coordinates = [lax.broadcasted_iota(np.int32, rows, at) for at in range(batch_dims)]
    coordinates += [normalize_indices(indices[..., at], size) for at, size in enumerate(shape[batch_dims:])]
    return jnp.broadcast_to(flat_positions(coordinates, shape), rows)


def true_indices(indices: Tensor, size: Dim) -> Array:
    """`indices` for an axis whose true size is `size`, made fit for the array at its capacity. Padding becomes 0."""
    plain = fill(indices, 0)
    return normalize_indices(plain, on_device(size)) if isinstance(size, Size) else plain


def true_tuples(indices: Tensor, sizes: Sequence[Dim]) -> Array:
    """`true_indices` for tuples of coordinates on axes of these `sizes`."""
    plain = fill(indices, 0)
    if not any(isinstance(size, Size) for size in sizes):
        return plain
    columns = [true_indices(lax.slice_in_dim(plain, at, at + 1, axis=-1), size) for at, size in enumerate(sizes)]
    return lax.concatenate([signed(column).astype(int) for column in columns], plain.ndim - 1)


def covering(data: Tensor, indices: Tensor, axis: int) -> Array:
    """`raw(data)`, with at least the capacity of the elementwise `indices` on the axes other than `axis`."""
    if indices.ndim != data.ndim:
        raise ValueError(f"indices must have {data.ndim} dimensions, as data does, got {indices.ndim}")
    capacities = list(raw(data).shape)
    for other in range(data.ndim):
        if other != axis and (is_padded(data, [other]) or is_padded(indices, [other])):
            message = f"on axis {other}, indices can have at most the {{limit}} elements of data, got {{value}}"
            require_at_most(indices.shape[other], data.shape[other], message)
            capacities[other] = max(capacities[other], raw(indices).shape[other])
    return refit(raw(data), capacities)
