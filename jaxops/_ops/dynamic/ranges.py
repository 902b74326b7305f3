"""Slices and ranges whose bounds arrive at run time."""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.arithmetic import exact_divide
from jaxops._core.axes import normalize_axes
from jaxops._core.padded import Padded, Tensor, TensorLike
from jaxops._core.padding import on_device, padded, raw, reserve
from jaxops._core.shapes import Shape, range_length
from jaxops._core.size import Dim, Number, Size, apply, hint, maximum, resolved
from jaxops._core.slices import require_nonzero
from jaxops._ops.dynamic.define import Capacity, concrete, dynamic_operator, inheriting, off_tape
from jaxops._ops.gather import take
from jaxops._ops.indices import as_indices, signed

Bounds = ArrayLike | Sequence[ArrayLike]


def dynamic_strided_slice_shape(
    shape: Sequence[int], begin: Bounds, end: Bounds, strides: Bounds, *, axes: Sequence[int] | None = None
) -> tuple[int, ...]:
    """The true shape of `dynamic_strided_slice`'s result, computed on the host.

    >>> jaxops.dynamic_strided_slice_shape((10, 8), [-1], [2], [-3])
    (3, 8)
    """
    sizes = [int(size) for size in shape]
    begin, end, strides = ([int(bound) for bound in np.array(each, object, ndmin=1)] for each in (begin, end, strides))
    picked = Shape(sizes).slice_ranges(begin, end, strides, axes)
    return tuple(len(picked[axis]) if axis in picked else size for axis, size in enumerate(sizes))


def dynamic_strided_slice(
    data: TensorLike,
    begin: Bounds,
    end: Bounds,
    strides: Bounds,
    *,
    axes: Sequence[int] | None = None,
    capacity: Capacity = None,
) -> Padded:
    """`strided_slice` with bounds that may be traced. The axes that it does not slice stay static.

    Under `jit` the capacity is the shape of `data`, unless one is given: a number, or one for each of `axes`.
    A step of zero is a `ValueError`; a traced one gives an empty result that is marked `overflowed`.

    >>> piece = jax.jit(jaxops.dynamic_strided_slice)(jnp.arange(6), jnp.array([-1]), jnp.array([0]), jnp.array([-2]))
    >>> piece.data.shape, piece.trim()
    ((6,), Array([5, 3, 1], dtype=int32))
    """
    data = off_tape(data)
    if any(0 in np.ravel(concrete(leaf)) for leaf in jax.tree.leaves(strides)):
        raise ValueError("a slice's step cannot be zero")
    begin, end, strides = bounds = [as_indices(each) for each in (begin, end, strides)]
    count = bounds[0].size if axes is None else len(axes)
    if any(each.ndim > 1 or each.size != count for each in bounds):
        raise ValueError(f"begin, end and strides must be vectors of {count}, got {[each.shape for each in bounds]}")
    axes = normalize_axes(range(count) if axes is None else axes, data.ndim)
    if isinstance(capacity, Sequence) and len(capacity) == count:
        capacity = [room for _, room in sorted(zip(axes, capacity, strict=True))]
    piece = _dynamic_strided_slice(data, begin, end, strides, axes=axes, capacity=capacity)
    return inheriting(piece, [None if axis in axes else size for axis, size in enumerate(data.shape)], data)


def _extent(size: int | Array, begin: Array, end: Array, step: Array) -> tuple[Array, Array, Array]:
    """`clamped_range` on the device: the first position, the step, and the length, which is -1 for a zero step."""
    begin, end, step = (jnp.clip(signed(each), -size - 1, size + 1).astype(int) for each in (begin, end, step))
    backwards = (step < 0).astype(int)
    first = jnp.clip(jnp.where(begin < 0, begin + size, begin), 0, size - backwards)
    end = jnp.clip(jnp.where(end < 0, end + size, end), -backwards, size - backwards)
    span = jnp.maximum((end - first) * jnp.sign(step), 0)
    return first, step, jnp.where(step == 0, -1, -(-span // jnp.maximum(jnp.abs(step), 1)))


def _extents(data: Tensor, bounds: Sequence[Array], axes: Sequence[int]) -> dict[int, tuple[Array, Array, Array]]:
    sizes = cast(tuple[int | Array, ...], data.shape)  # they are off the tape
    return {axis: _extent(sizes[axis], *(each.ravel()[at] for each in bounds)) for at, axis in enumerate(axes)}


def _slice_shape(data: Tensor, *bounds: Array, axes: Sequence[int]) -> list[int | Array]:
    extents = _extents(data, bounds, axes)
    return [extents[axis][2] if axis in extents else size for axis, size in enumerate(raw(data).shape)]


@dynamic_operator(_slice_shape, bound=lambda data, *bounds, axes: raw(data).shape)
def _dynamic_strided_slice(x: Tensor, *bounds: Array, axes: Sequence[int], capacity: tuple[int, ...]) -> Array:
    data = raw(x)
    for axis, (first, step, length) in _extents(x, bounds, axes).items():
        at = jnp.arange(capacity[axis])
        data = take(data, jnp.where(at < length, first + step * at, data.shape[axis]), axis, fill=0)
    return data


def arange(
    start: ArrayLike, stop: ArrayLike | None = None, step: ArrayLike = 1, *, capacity: Capacity = None
) -> Padded:
    """`start`, `start + step` and so on, up to but not including `stop`. Alone, `start` is the stop.

    Under `jit` it needs `capacity`, except for sizes that `bucketed` knows. A step of zero, or a length that is not
    finite, is a `ValueError`; where that is traced, the result is empty and marked `overflowed`.

    >>> jax.jit(lambda stop: jaxops.arange(1, stop, 3, capacity=8))(9).trim()
    Array([1, 4, 7], dtype=int32)
    """
    scalars = (0, start, step) if stop is None else (start, stop, step)
    if any(isinstance(each, Size) for each in scalars):
        if all(isinstance(each, (int, Size)) for each in scalars):
            return cast(Padded, sized_range(*cast(Sequence[Dim], scalars), dtype=np.dtype(np.int64)))
        scalars = (jnp.asarray(scalars[0]), jnp.asarray(scalars[1]), jnp.asarray(scalars[2]))
    if any(np.ndim(each) for each in scalars):
        raise ValueError(f"start, stop and step must be scalars, got shapes {[np.shape(each) for each in scalars]}")
    if concrete(scalars[2]) == 0:
        raise ValueError("a range's step cannot be zero")
    for each in scalars:
        if isinstance(each, (np.ndarray, np.integer)) and each.dtype.kind in "iu" and as_indices(each) != each:
            raise ValueError(f"the integer {each} needs 64 bits; turn on JAX's jax_enable_x64 option")
    return _arange(*scalars, capacity=capacity)


def sized_range(first: Number, last: Number, step: Number, *, dtype: np.dtype, least: DTypeLike = np.float32) -> Tensor:
    """`arange` for numbers and Sizes that the host knows. Floats are worked out in the type `least`, or a wider one."""
    require_nonzero(step, "a range's step")
    if jnp.issubdtype(dtype, jnp.integer):
        length, working = range_length(*(cast(Dim, resolved(each)) for each in (first, last, step))), dtype
    else:
        working = jnp.promote_types(dtype, least)
        first, last, step = (apply("cast", each, np.dtype(working)) for each in (first, last, step))
        span, stride = (apply("cast", each, np.dtype(np.float64)) for each in (apply("sub", last, first), step))
        steps = apply("ceil", apply("divide", span, stride))  # in float64, as ONNX Runtime and NumPy count
        if hint(steps) is not None and not np.isfinite(hint(steps)):
            raise ValueError(f"the range from {first} to {last} by {step} has no finite length")
        length = maximum(apply("cast", steps, np.dtype(np.int64)), 0)
    length, capacity = reserve(length)
    working = jax.dtypes.canonicalize_dtype(working)
    values = on_device(first, working) + lax.iota(working, capacity) * on_device(step, working)
    return padded(values.astype(jax.dtypes.canonicalize_dtype(dtype)), [length])


def _working(*scalars: Array) -> list[Array]:
    dtype = jnp.result_type(*scalars)
    half = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return [each.astype(np.float32 if half else dtype) for each in scalars]


def _range_shape(*scalars: Array) -> tuple[Array]:
    start, stop, step = _working(*scalars)
    if jnp.issubdtype(start.dtype, jnp.floating):
        length = jnp.ceil(exact_divide(stop - start, step))
        return (jnp.where(jnp.isfinite(length), jnp.maximum(length, 0).astype(int), -1),)
    # The distance between two signed integers fits only the unsigned type.
    unsigned = np.dtype(f"u{start.dtype.itemsize}")
    low, high = jnp.where(step > 0, start, stop), jnp.where(step > 0, stop, start)
    stride = jnp.maximum(jnp.abs(step).astype(unsigned), 1)
    length = jnp.where(high > low, (high.astype(unsigned) - low.astype(unsigned) - 1) // stride + 1, 0)
    return (jnp.where(step == 0, -1, signed(length.astype(jax.dtypes.canonicalize_dtype(np.uint64)))),)


@dynamic_operator(_range_shape)
def _arange(*scalars: Array, capacity: tuple[int]) -> Array:
    start, _, step = _working(*scalars)
    return (start + lax.iota(start.dtype, capacity[0]) * step).astype(jnp.result_type(*scalars))
