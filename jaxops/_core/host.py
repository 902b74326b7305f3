"""Cutting, extending and stacking arrays on the host. On the device that would compile once for each size."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops._core.machine import aligned_empty
from jaxops._core.operation import replaced

_Plain = Array | np.ndarray
_WORTH_ALIGNING = 2**12  # elements


def blank(shape: tuple[int, ...], dtype: np.dtype, corner: Sequence[slice]) -> np.ndarray:
    """An array for `corner` to be written to. No answer depends on what the rest holds, but a user may see it."""
    if math.prod(shape) < _WORTH_ALIGNING:
        return np.zeros(shape, dtype)
    result = aligned_empty(shape, dtype)
    for axis, part in enumerate(corner):
        result[(*corner[:axis], slice(part.stop, None))] = 0
    return result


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
            result = blank(whole, array.dtype, corner)
            result[corner] = array[corner]
        return result

    return x if x.shape == shape else _on_host(resize, x)


def stacked(arrays: Sequence[_Plain]) -> _Plain:
    return _on_host(lambda *each: np.stack(each), *arrays)


def cut(x: Array, shape: tuple[int, ...]) -> Array:
    """The first corner of `x`, as a JAX array."""
    return corners([(x, tuple(map(slice, shape)))])[0]


def corners(parts: Iterable[tuple[Array, tuple[int | slice, ...]]]) -> list[Array]:
    """`x[key]` for each pair, as JAX arrays. A key may pick a row, and its slices start at 0."""
    results: list[Any] = []
    for x, key in parts:
        cuts = [axis for axis, part in enumerate(key) if part != slice(x.shape[axis])]
        if isinstance(x, Array) and not cuts:
            results.append(x)
        elif isinstance(x, np.ndarray):  # its owner may write to it
            results.append(x[(*key, ...)].copy())
        elif isinstance(x, jax.core.Tracer) or is_split(x, cuts):
            results.append(x[(*key, ...)])
        else:
            results.append(_on_host(operator.itemgetter((*key, ...)), x))
    # Only NumPy has arrays of float0. One call for all the others takes half the time.
    hosted = [at for at, x in enumerate(results) if isinstance(x, np.ndarray) and x.dtype != jax.float0]
    return (
        replaced(results, zip(hosted, jax.device_put([results[at] for at in hosted]), strict=True))
        if hosted
        else results
    )


def is_split(x: Array, axes: Sequence[int]) -> bool:
    """Whether it lies on several machines, or on several devices along one of these axes."""
    if len(x.sharding.device_set) == 1:
        return False
    return not x.is_fully_addressable or any(x.sharding.shard_shape(x.shape)[at] != x.shape[at] for at in axes)
