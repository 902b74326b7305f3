"""Cutting, extending and stacking arrays on the host. On the device that would compile once for each size."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

_Plain = Array | np.ndarray
blank = np.zeros  # nothing may rely on what padding holds, and the tests put garbage there


def _on_host(function: Callable[..., np.ndarray], *arrays: _Plain) -> _Plain:
    """The result is a NumPy array, unless only a JAX array can stand for it. A random key gets one more axis."""
    x = arrays[0]
    if isinstance(x, Array) and not isinstance(x.dtype, np.dtype):
        bits = _on_host(function, *map(jax.random.key_data, arrays))
        return jax.random.wrap_key_data(jax.device_put(bits), impl=jax.random.key_impl(x))
    result = function(*map(np.asarray, arrays))
    if not (isinstance(x, Array) and x.committed):
        return result
    return jax.device_put(result, x.sharding if result.ndim == x.ndim or len(x.devices()) == 1 else None)


def resized(x: _Plain, shape: tuple[int, ...]) -> _Plain:
    """`x` cut, or extended with zeros."""

    def resize(array: np.ndarray) -> np.ndarray:
        corner, whole = tuple(map(slice, map(min, shape, x.shape))), (*shape, *array.shape[len(shape) :])
        if (result := array[corner]).shape != whole:
            result = blank(whole, array.dtype)
            result[corner] = array[corner]
        return result

    return x if x.shape == shape else _on_host(resize, x)


def stacked(arrays: Sequence[_Plain]) -> _Plain:
    return _on_host(lambda *each: np.stack(each), *arrays)


def cut(x: Array, shape: tuple[int, ...], row: int | None = None) -> Array:
    """The first corner of `x`, or of one of its rows, as a JAX array."""
    corner = (*([] if row is None else [row]), *map(slice, shape), ...)
    if x.dtype == jax.float0:  # only NumPy has arrays of this type
        return x[corner]
    if row is None and isinstance(x, Array):
        if x.shape == shape:
            return x
        if isinstance(x, jax.core.Tracer) or is_split(x, [at for at, size in enumerate(shape) if size != x.shape[at]]):
            return x[corner]
    return result if isinstance(result := _on_host(lambda array: array[corner], x), Array) else jax.device_put(result)


def is_split(x: Array, axes: Sequence[int]) -> bool:
    """Whether it lies on several machines, or on several devices along one of these axes."""
    if len(x.sharding.device_set) == 1:
        return False
    return not x.is_fully_addressable or any(x.sharding.shard_shape(x.shape)[at] != x.shape[at] for at in axes)
