"""The passes over the data that resize it."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.padding import Plain
from jaxops._kernels.cpu import rows
from jaxops._ops.interpolation import restore_dtype, working_dtype
from jaxops._ops.resize.coordinates import Filter, Stretch, Tables, repeat_count

_MOST_UNROLLED_TAPS = 8


def resample(x: Array, stretches: Sequence[Stretch], options: Filter) -> Array:
    """Carry out `stretches`. No real result reads beyond a stretch's `size`."""
    shape, dtype = list(x.shape), x.dtype
    for stretch in stretches:
        shape[stretch.axis] = stretch.capacity
    if not stretches or 0 in shape or 0 in x.shape:
        return jnp.zeros(shape, dtype) if stretches else x
    if options.method != "nearest":
        if dtype.kind == "b":
            raise ValueError(f"booleans can be resized only with 'nearest', not with {options.method!r}")
        x = x.astype(working_dtype(dtype))
    real = np.dtype(np.float64 if dtype in (np.float64, np.complex128) and options.method != "nearest" else np.float32)
    repeats, outside = {}, []
    # Axes that shrink go first, then inner ones, so that the largest pass moves whole rows.
    for stretch in sorted(stretches, key=lambda each: (each.capacity > x.shape[each.axis], -each.axis)):
        axis, count = stretch.axis, repeat_count(stretch, options)
        if count and count * x.shape[axis] >= stretch.capacity:
            repeats[axis] = count
            continue
        tables = Tables(stretch, options, real)
        if options.method == "nearest":
            x = jnp.take(x, tables.nearest(), axis, mode="clip")
        else:
            x = rows.blend(x, axis, *tables.weighted(), functools.partial(_weighted_sum, axis=axis))
        if options.crops:
            outside.append(_along(tables.outside(), axis, x.ndim))
    x = _repeated(x, repeats)[tuple(map(slice, shape))]
    if x.dtype != dtype:
        rounds = jnp.issubdtype(dtype, jnp.integer) and (options.widens or options.method == "cubic")
        x = restore_dtype(jnp.round(x) if rounds else x, dtype)
    for mask in outside:
        x = jnp.where(mask, jnp.asarray(options.fill_value).astype(dtype), x)
    return x


def _along(table: Plain, axis: int, ndim: int) -> Plain:
    return table.reshape((1,) * axis + table.shape + (1,) * (ndim - axis - 1))


def _weighted_sum(x: Array, indices: Plain, weights: Plain, *, axis: int) -> Array:
    def term(index: Plain, weight: Plain) -> Array:
        weight = _along(weight.astype(x.dtype), axis, x.ndim)
        # Spare taps, whose number depends on padding, must not spread a NaN.
        return jnp.where(weight == 0, 0, jnp.take(x, index, axis, mode="clip")) * weight

    if len(indices) > _MOST_UNROLLED_TAPS:
        return term(indices, weights).sum(axis)
    terms = list(map(term, indices, weights))
    return sum(terms[1:], terms[0])


def _repeated(x: Array, counts: dict[int, int]) -> Array:
    spread: list[int] = []
    kept = []
    for axis, size in enumerate(x.shape):
        kept.append(len(spread))
        spread += [size, counts[axis]] if axis in counts else [size]
    shape = [size * counts.get(axis, 1) for axis, size in enumerate(x.shape)]
    return lax.broadcast_in_dim(x, spread, kept).reshape(shape)
