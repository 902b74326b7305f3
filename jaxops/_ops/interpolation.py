"""What the operators that interpolate share: the kernels, the working type, and reading at fractional positions."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

# How many elements on each side of a position a method reads.
Values = TypeVar("Values", Array, np.ndarray)
SUPPORT = {"nearest": 0, "linear": 1, "cubic": 2}


def working_dtype(dtype: DTypeLike) -> np.dtype:
    """The type in which elements of `dtype` are weighted and summed."""
    wide = jnp.issubdtype(dtype, jnp.integer) and np.dtype(dtype).itemsize > 2
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if wide else jnp.promote_types(dtype, np.float32)))


def restore_dtype(x: Array, dtype: DTypeLike) -> Array:
    """Interpolated values as `dtype`. Integers are cut towards zero, and saturate."""
    if jnp.issubdtype(dtype, jnp.integer):
        # Weights add up to 1 only within rounding, which would turn a flat region of 200s into 199s.
        nearest = jnp.round(x)
        x = jnp.where(jnp.abs(x - nearest) <= 4 * jnp.finfo(x.dtype).eps * jnp.abs(x), nearest, x)
    return x.astype(dtype)


def unfused(product: Array) -> Array:
    """Keeps XLA from fusing a product into the next sum, which would move a position off an exact tie."""
    return jnp.where(jnp.isnan(product), np.nan, product)


def kernel(method: str, distance: Values, cubic_a: float = -0.75) -> Values:
    """The weight of an element at `distance`, a NumPy or a JAX array, from the position being read."""
    xp, d = (jnp if isinstance(distance, Array) else np), abs(distance)
    if method == "linear":
        return xp.where(d >= 1, 0, 1 - d)
    near = (d - 1) * (((cubic_a + 2) * d - 1) * d - 1)
    far = cubic_a * (d - 1) * (d - 2) * (d - 2)
    return xp.where(d >= 2, 0, xp.where(d <= 1, near, far))


class Tap(NamedTuple):
    """One neighbour of each position, along one axis."""

    indices: Array
    weight: Array
    outside: Array  # where it reads zero in place of an element


def axis_taps(position: Array, size: ArrayLike, method: str, padding: str, align_corners: bool = False) -> list[Tap]:
    """The neighbours of `position` on an axis of `size` elements, extended by "zeros", "border" or "reflection"."""
    size = jnp.asarray(size, position.dtype)
    if padding != "reflection":
        position = jnp.clip(position, -3, size + 2)  # nothing changes farther out, and infinity becomes harmless
    if method == "nearest":
        neighbours = [(jnp.round(position), jnp.ones_like(position))]
    else:
        floor = jnp.floor(position)
        fraction, offsets = position - floor, range(1 - SUPPORT[method], 1 + SUPPORT[method])
        weights = [1 - fraction, fraction] if method == "linear" else [kernel(method, fraction - at) for at in offsets]
        neighbours = [(floor + offset, weight) for offset, weight in zip(offsets, weights, strict=True)]
    taps = []
    for index, weight in neighbours:
        if padding == "reflection":
            period = jnp.maximum(2 * (size - 1) if align_corners else 2 * size, 1)
            index = index % period
            index = jnp.where(index < size, index, period - index - (0 if align_corners else 1))
        outside = (index < 0) | (index >= size) if padding == "zeros" else jnp.zeros(index.shape, bool)
        taps.append(Tap(jnp.clip(index, 0, jnp.maximum(size - 1, 0)).astype(np.int32), weight, outside))
    return taps


def read_taps(x: Array, taps: Sequence[Sequence[Tap]]) -> Array:
    """Interpolate `x`, [batch, *spatial, channels], with taps of shape [batch, *points] for each spatial axis.

    Returns [batch, *points, channels], in the working type unless there is only one tap to read.
    """
    batch, *spatial, channels = x.shape
    points = taps[0][0].indices.shape
    if 0 in spatial:
        return jnp.zeros((*points, channels), x.dtype)
    rows = x.reshape(batch * math.prod(spatial), channels)
    corners = list(itertools.product(*taps))
    terms = []
    for corner in corners:
        row, outside = jax.lax.broadcasted_iota(np.int32, points, 0), jnp.zeros(points, bool)
        for tap, capacity in zip(corner, spatial, strict=True):
            row, outside = row * capacity + tap.indices, outside | tap.outside
        term = jnp.where(outside[..., None], jnp.zeros((), x.dtype), jnp.take(rows, row, 0, mode="clip"))
        if len(corners) > 1:
            weight = math.prod((tap.weight for tap in corner[1:]), start=corner[0].weight)
            term = term.astype(working_dtype(x.dtype)) * weight[..., None].astype(working_dtype(x.dtype))
        terms.append(term)
    return sum(terms[1:], terms[0])
