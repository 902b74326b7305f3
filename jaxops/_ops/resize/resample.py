"""The passes over the data that resize it."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._ops.interpolation import restore_dtype, working_dtype
from jaxops._ops.resize.coordinates import Filter, Stretch, Tables, repeat_count
from jaxops._primitives.images import Blend, along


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
            x = Blend(axis)(x, *map(jnp.asarray, tables.weighted()))
        if options.crops:
            outside.append(along(tables.outside(), axis, x.ndim))
    x = _repeated(x, repeats)[tuple(map(slice, shape))]
    if x.dtype != dtype:
        rounds = jnp.issubdtype(dtype, jnp.integer) and (options.widens or options.method == "cubic")
        x = restore_dtype(jnp.round(x) if rounds else x, dtype)
    for mask in outside:
        x = jnp.where(mask, jnp.asarray(options.fill_value).astype(dtype), x)
    return x


def _repeated(x: Array, counts: dict[int, int]) -> Array:
    spread: list[int] = []
    kept = []
    for axis, size in enumerate(x.shape):
        kept.append(len(spread))
        spread += [size, counts[axis]] if axis in counts else [size]
    shape = [size * counts.get(axis, 1) for axis, size in enumerate(x.shape)]
    return lax.broadcast_in_dim(x, spread, kept).reshape(shape)
