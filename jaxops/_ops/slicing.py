"""Slices and crops. Their bounds are static, or sizes of padded arrays."""

from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.axes import normalize_axes, normalize_axis
from jaxops._core.jit import also_padded, operator
from jaxops._core.padded import Padded, Tensor, TensorLike
from jaxops._core.padding import as_tensor, holds, on_device, padded, raw, replace
from jaxops._core.rules import aware
from jaxops._core.shapes import Shape, slice_bounds
from jaxops._core.size import Dim, Size, maximum, select
from jaxops._core.slices import sliced_extent, static_slice, window
from jaxops._core.windows import Length


def _slice_rule(
    _: object,
    data: TensorLike,
    begin: Sequence[Dim],
    end: Sequence[Dim],
    strides: Sequence[Dim] | None,
    *,
    axes: Sequence[int] | None,
) -> Tensor:
    x = as_tensor(data)
    for axis, (start, stop, step) in slice_bounds(x.ndim, begin, end, strides, axes).items():
        x = window(x, axis, *sliced_extent(x, axis, start, stop, step), step)
    return x


@operator("begin", "end", "strides", "axes", padding=_slice_rule)
def strided_slice(
    data: ArrayLike,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int] | None = None,
    *,
    axes: Sequence[int] | None = None,
) -> Array:
    """Take `begin:end:stride` on each of `axes`, by default the leading ones.

    Negative bounds count from the end, and bounds outside the axis are clamped as in ONNX.

    >>> jaxops.strided_slice(jnp.arange(6), [-1], [-100], [-2])
    Array([5, 3, 1], dtype=int32)
    """
    data = jnp.asarray(data)
    for axis, (start, stop, stride) in slice_bounds(data.ndim, begin, end, strides, axes).items():
        data = static_slice(data, axis, start, stop, stride)
    return data


@also_padded
def slice_like(data: ArrayLike, like: ArrayLike, *, axes: Sequence[int] | None = None) -> Array:
    """Cut `data` to `like`'s sizes on `axes`, by default on the leading axes that both have.

    A negative axis counts from the end of `data`, and means the same position in `like`.

    >>> jaxops.slice_like(jnp.zeros((4, 5, 6)), jnp.zeros((2, 3))).shape
    (2, 3, 6)
    """
    shape, sizes = np.shape(data), np.shape(like)
    axes = range(min(len(shape), len(sizes))) if axes is None else axes
    for axis in axes:
        if normalize_axis(axis, len(shape)) >= len(sizes):
            raise ValueError(f"axis {axis} of data, with shape {shape}, is missing from like, with shape {sizes}")
    axes = normalize_axes(axes, len(shape))
    if isinstance(like, Padded):
        return _slice_like_padded(data, like, axes=axes)  # type: ignore[return-value]
    return crop(data, [0] * len(axes), [sizes[axis] for axis in axes], axes=axes)


@operator("axes", padding=aware)
def _slice_like_padded(data: TensorLike, like: Tensor, *, axes: Sequence[int]) -> Tensor:
    return _crop_rule(crop, data, [0] * len(axes), [like.shape[axis] for axis in axes], axes=axes)


def _crop_rule(
    _: object, data: TensorLike, offsets: Sequence[Dim], sizes: Sequence[Dim], *, axes: Sequence[int] | None
) -> Tensor:
    x = as_tensor(data)
    for axis, (offset, size, _) in slice_bounds(x.ndim, offsets, sizes, None, axes).items():
        x = window(x, axis, _crop_start(offset, size, axis, x.shape[axis]), size)
    return x


def _crop_start(offset: Length, size: Length, axis: int, length: Length) -> Length:
    begin = cast(Length, select(offset < 0, offset + length, offset))
    if not (holds(begin >= 0) and holds(size >= 0) and holds(begin + size <= length)):
        raise ValueError(f"cannot take {size} elements from offset {offset} of axis {axis}, which has {length}")
    return begin


@operator("offsets", "sizes", "axes", padding=_crop_rule)
def crop(data: ArrayLike, offsets: Sequence[int], sizes: Sequence[int], *, axes: Sequence[int] | None = None) -> Array:
    """Take `sizes` elements from `offsets` on each of `axes`, by default the leading ones.

    A negative offset counts from the end. A window that does not fit is a `ValueError`.

    >>> jaxops.crop(jnp.arange(6), [1], [3])
    Array([1, 2, 3], dtype=int32)
    """
    data = jnp.asarray(data)
    for axis, (offset, size, _) in slice_bounds(data.ndim, offsets, sizes, None, axes).items():
        begin = _crop_start(offset, size, axis, data.shape[axis])
        data = static_slice(data, axis, begin, begin + size, 1)
    return data


def _center_rule(_: object, data: TensorLike, sizes: Sequence[Dim], *, axes: Sequence[int] | None) -> Tensor:
    shape = as_tensor(data).shape
    windows = slice_bounds(len(shape), sizes, sizes, None, axes)
    offsets = [maximum(shape[axis] - size, 0) // 2 for axis, (size, _, _) in windows.items()]
    return crop(data, offsets, sizes, axes=list(windows))


@operator("sizes", "axes", padding=_center_rule)
def center_crop(data: ArrayLike, sizes: Sequence[int], *, axes: Sequence[int] | None = None) -> Array:
    """Take the middle `sizes` elements on each of `axes`, by default the leading ones.

    Where the margin is odd, the extra element is dropped from the end.

    >>> jaxops.center_crop(jnp.arange(6), [3])
    Array([1, 2, 3], dtype=int32)
    """
    return raw(_center_rule(None, data, sizes, axes=axes))


@operator("sizes", "axis", padding=aware)
def split(x: TensorLike, sizes: int | Sequence[Dim], axis: int = 0) -> list[Tensor]:
    """`x` cut along `axis` into pieces of these `sizes`, as in `lax.split`.

    A number gives that many pieces of equal size. Where they do not divide the axis, the last ones are shorter.

    >>> jaxops.split(jnp.arange(5), 2)
    [Array([0, 1, 2], dtype=int32), Array([3, 4], dtype=int32)]
    """
    x = as_tensor(x)
    axis, (given, count) = normalize_axis(axis, x.ndim), (sizes, 0) if isinstance(sizes, Sequence) else (None, sizes)
    if given is None and count < 1:
        raise ValueError(f"the number of pieces must be positive, got {count}")
    lengths = Shape(x.shape).split(axis, given, count)
    if isinstance(x, Array) and lengths and not any(isinstance(size, Size) for size in lengths):
        return list(lax.split(x, lengths, axis))  # type: ignore[arg-type]
    return [window(x, axis, sum(lengths[:at]), size) for at, size in enumerate(lengths)]


@operator("count", "axis", padding=aware)
def take_last(x: TensorLike, count: int, axis: int = 0) -> Tensor:
    """The last `count` elements along `axis`, after as many zeros as are missing. That axis of the result is static.

    >>> kept = jaxops.Padded(jnp.array([7, 8, 0, 0]), (jnp.array(2),))
    >>> jaxops.take_last(kept, 3)
    Array([0, 7, 8], dtype=int32)
    """
    x = as_tensor(x)
    if count < 0:
        raise ValueError(f"count cannot be negative, got {count}")
    axis = normalize_axis(axis, x.ndim)
    longer = jnp.pad(raw(x), replace([(0, 0)] * x.ndim, axis, (count, 0)))
    last = lax.dynamic_slice_in_dim(longer, on_device(x.shape[axis]), count, axis)
    return padded(last, replace(x.shape, axis, count))
