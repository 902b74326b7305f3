"""The maximum, mean and norm of a sliding window, and the inverse of taking the maximum."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import (
    as_tensor,
    fill,
    mapped,
    match,
    on_device,
    padded,
    positions,
    raw,
    require_static,
    reserve,
    valid,
)
from jaxops._core.rules import aware
from jaxops._core.size import Dim, Size
from jaxops._core.sliding import Pads, WindowPlan, is_same, place_window, with_one_place
from jaxops._core.windows import PerAxis, per_axis, spatial_axes
from jaxops._ops.casting import widened_floats
from jaxops._ops.reductions import extreme_value, extremum, reduce_mean
from jaxops._ops.window_reductions import counted_ranges, norm, window_argmax, window_max, window_mean, window_norm

_OPTIONS = ("kernel", "strides", "pads", "dilations", "ceil_mode", "oversized", "channels_last")


@operator(*_OPTIONS, padding=aware)
def max_pool(
    x: TensorLike,
    kernel: PerAxis | None,
    *,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    ceil_mode: bool = False,
    oversized: bool = False,
    channels_last: bool = False,
) -> Tensor:
    """The largest element in each window of `x`, [batch, channels, *spatial]. NaN wins, and the pads never do.

    The options are those of `conv`, so `strides` is 1 unless given.

    Args:
        kernel: the window's sizes, or None for one window over the whole of each image.
        ceil_mode: a last window may hang over the end, unless it would start in the pads.
        oversized: a window that is larger than the input, by less than its stride, still gives one result.

    >>> jaxops.max_pool(jnp.array([[[1, 5, 2, 4, 3]]]), 2, strides=2, ceil_mode=True)
    Array([[[5, 4, 3]]], dtype=int32)
    """
    x = as_tensor(x)
    lowest = extreme_value(x.dtype, largest=False)
    if kernel is None:
        axes = _image_axes(x, channels_last)
        return _with_pooled_sizes(extremum(fill(x, lowest, axes), axes, largest=True), x, axes)
    placed = _placed(x, kernel, strides, pads, dilations, ceil_mode, oversized, channels_last)
    return placed.result(window_max(placed.input(x, lowest), window=placed.window, first_axis=placed.axes[0]))


@operator(*_OPTIONS, "column_major", padding=aware)
def argmax_pool(
    x: TensorLike,
    kernel: PerAxis,
    *,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    ceil_mode: bool = False,
    oversized: bool = False,
    column_major: bool = False,
    channels_last: bool = False,
) -> Tensor:
    """Where `max_pool` finds each result: the first of equal elements, as an index into all of `x`, flattened.

    The index counts in the order [batch, channels, *spatial], even with `channels_last`. With `column_major`, the
    first spatial axis runs fastest.

    >>> jaxops.argmax_pool(jnp.array([[[1, 5, 2, 4]], [[7, 7, 0, 1]]]), 2, strides=2)[:, 0]
    Array([[1, 3], [4, 7]], dtype=int32)
    """
    x = as_tensor(x)
    placed = _placed(x, kernel, strides, pads, dilations, ceil_mode, oversized, channels_last)
    labels = jnp.zeros((), int)
    for axis in (0, x.ndim - 1 if channels_last else 1, *(reversed(placed.axes) if column_major else placed.axes)):
        places = positions(raw(x).shape[axis], axis, x.ndim).astype(labels.dtype)
        labels = labels * on_device(x.shape[axis], labels.dtype) + places
    data, labels = placed.input(x, extreme_value(x.dtype, largest=False)), placed.input(padded(labels, x.shape), -1)
    return placed.result(window_argmax(data, labels, window=placed.window, first_axis=placed.axes[0]))


@operator(*_OPTIONS, "count_include_pad", padding=aware)
def average_pool(
    x: TensorLike,
    kernel: PerAxis | None,
    *,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    oversized: bool = False,
    channels_last: bool = False,
) -> Tensor:
    """The mean of each window, with the options of `max_pool`.

    The pads count, as zeros, only with `count_include_pad`. What hangs over them never counts.

    >>> jaxops.average_pool(jnp.array([[[1., 2., 6.]]]), 2, pads=(1, 0))
    Array([[[1. , 1.5, 4. ]]], dtype=float32)
    """
    x = as_tensor(x)
    if kernel is None:
        return reduce_mean(mapped(widened_floats, x), _image_axes(x, channels_last), keepdims=True).astype(x.dtype)
    placed = _placed(x, kernel, strides, pads, dilations, ceil_mode, oversized, channels_last)
    sizes = [x.shape[axis] for axis in placed.axes]
    counted = jax.tree.map(on_device, counted_ranges(sizes, placed.pads, placed.overhangs, count_include_pad))
    return placed.result(window_mean(placed.input(x, 0), counted, window=placed.window, first_axis=placed.axes[0]))


@operator(*_OPTIONS, "p", padding=aware)
def lp_pool(
    x: TensorLike,
    kernel: PerAxis | None,
    *,
    p: float = 2,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    ceil_mode: bool = False,
    oversized: bool = False,
    channels_last: bool = False,
) -> Tensor:
    """The `p`-norm of each window, with the options of `max_pool`. A window of zeros has a gradient of zero.

    >>> jaxops.lp_pool(jnp.array([[[3., -4., 0., 0.]]]), 2, strides=2)
    Array([[[5., 0.]]], dtype=float32)
    """
    x = as_tensor(x)
    if kernel is None:
        axes = _image_axes(x, channels_last)
        return _with_pooled_sizes(
            norm(fill(x, 0, axes), p, functools.partial(jnp.sum, axis=axes, keepdims=True)), x, axes
        )
    placed = _placed(x, kernel, strides, pads, dilations, ceil_mode, oversized, channels_last)
    return placed.result(window_norm(placed.input(x, 0), p=p, window=placed.window, first_axis=placed.axes[0]))


@operator("shape", padding=aware)
def max_unpool(values: TensorLike, indices: TensorLike, shape: Sequence[Dim]) -> Tensor:
    """Zeros of `shape`, with `values` at the flat `indices`, such as those of `argmax_pool`.

    Where indices repeat, the last value stays. A value whose index is out of range is dropped.

    >>> jaxops.max_unpool(jnp.array([[[5, 4]]]), jnp.array([[[1, 3]]]), (1, 1, 4))
    Array([[[0, 5, 0, 4]]], dtype=int32)
    """
    values, indices = as_tensor(values), as_tensor(indices)
    if values.ndim != indices.ndim:
        raise ValueError(f"values and indices must have one shape, got {values.shape} and {indices.shape}")
    for axis in range(values.ndim):
        values, indices = match((values, axis), (indices, axis))
    sizes, capacities = zip(*map(reserve, shape), strict=True)
    flat = raw(indices)
    if 0 in (*capacities, *flat.shape):
        return padded(jnp.zeros(capacities, values.dtype), sizes)
    counts = valid(indices) & (flat >= 0) & (flat < on_device(math.prod(sizes), flat.dtype))
    if any(isinstance(size, Size) for size in sizes[1:]):
        flat = _index_at_capacity(flat, sizes, capacities)
    total = math.prod(capacities)
    places = jnp.where(counts, flat, total).ravel()
    last = jnp.full(total, -1, flat.dtype).at[places].max(jnp.arange(flat.size, dtype=flat.dtype), mode="drop")
    return padded(jnp.where(last >= 0, raw(values).ravel()[last], 0).reshape(capacities), sizes)


def _index_at_capacity(flat: Array, sizes: Sequence[Dim], capacities: Sequence[int]) -> Array:
    moved, stride = jnp.zeros_like(flat), 1
    for size, capacity in zip(sizes[::-1], capacities[::-1], strict=True):
        flat, place = jnp.divmod(flat, jnp.maximum(on_device(size, flat.dtype), 1))
        moved, stride = moved + place * stride, stride * capacity
    return moved


def _placed(
    x: Tensor,
    kernel: PerAxis,
    strides: PerAxis,
    pads: Pads,
    dilations: PerAxis,
    ceil_mode: bool,
    oversized: bool,
    channels_last: bool,
) -> WindowPlan:
    sizes = per_axis("kernel", kernel, len(spatial_axes(x.ndim, channels_last)), least=1)
    require_static(x, [-1 if channels_last else 1])
    placed = place_window(
        x.shape,
        sizes,
        strides=strides,
        pads=pads,
        dilations=dilations,
        ceil_mode=ceil_mode,
        channels_last=channels_last,
    )
    return with_one_place(placed, raw(x).shape) if oversized and not (ceil_mode or is_same(pads)) else placed


def _image_axes(x: Tensor, channels_last: bool) -> tuple[int, ...]:
    return () if x.ndim == 2 else tuple(spatial_axes(x.ndim, channels_last))


def _with_pooled_sizes(y: Array, x: Tensor, axes: Sequence[int]) -> Tensor:
    return padded(y.astype(x.dtype), [1 if axis in axes else size for axis, size in enumerate(x.shape)])
