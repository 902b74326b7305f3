"""Reductions over a `Window` whose spatial axes follow each other from `first_axis`."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.arithmetic import exact_divide, rounded
from jaxops._core.jit import operator
from jaxops._core.size import Dim
from jaxops._core.windows import Window
from jaxops._ops.casting import widened_floats
from jaxops._primitives.images import Pool


def _result_shape(x: Array, window: Window, first_axis: int) -> tuple[int, ...]:
    end = first_axis + len(window.kernel)
    return (*x.shape[:first_axis], *window.output_sizes(x.shape[first_axis:end]), *x.shape[end:])


def _reduce(x: Array, window: Window, first_axis: int, *, maximum: bool, divisor: int = 1) -> Array:
    if 0 in (shape := _result_shape(x, window, first_axis)):
        return jnp.zeros(shape, x.dtype)
    end = first_axis + len(window.kernel)
    return Pool(window.trimmed(x.shape[first_axis:end]).among(first_axis, x.ndim - end), maximum, divisor)(x)


@operator("window", "first_axis")
def window_max(x: Array, *, window: Window, first_axis: int) -> Array:
    return _reduce(x, window, first_axis, maximum=True)


@operator("window", "first_axis")
def window_sum(x: Array, *, window: Window, first_axis: int) -> Array:
    return _reduce(x, window, first_axis, maximum=False)


@operator("window", "first_axis")
def window_argmax(x: Array, labels: Array, *, window: Window, first_axis: int) -> Array:
    """The label of the first maximum or NaN in each window, in row-major order. Elements labelled -1 never win."""
    if 0 in (shape := _result_shape(x, window, first_axis)):
        return jnp.zeros(shape, labels.dtype)

    def better(best: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
        larger = (other[0] > best[0]) | (jnp.isnan(other[0]) & ~jnp.isnan(best[0]))
        wins = (other[1] >= 0) & (larger | (best[1] < 0))
        return jnp.where(wins, other[0], best[0]), jnp.where(wins, other[1], best[1])

    x, window = lax.stop_gradient(x), window.trimmed(x.shape[first_axis : first_axis + len(window.kernel)])
    for axis in reversed(range(len(window.kernel))):
        taps = functools.partial(window.along([axis]).taps, first_axis=first_axis + axis)
        x, labels = functools.reduce(better, zip(taps(x), taps(labels, -1), strict=True))
    return labels


def counted_ranges(
    sizes: Sequence[Dim], pads: Sequence[tuple[Dim, Dim]], overhangs: bool, count_include_pad: bool
) -> list[tuple[Dim, Dim] | None]:
    """For each axis, the places in the padded input that count towards a mean; None if all that a window meets do."""

    def counted(size: Dim, before: Dim, after: Dim) -> tuple[Dim, Dim] | None:
        unpadded = all(isinstance(amount, int) and amount == 0 for amount in (before, after))
        if not overhangs and (count_include_pad or unpadded):
            return None
        return (0, size + before + after) if count_include_pad else (before, size + before)

    return [counted(size, *pad) for size, pad in zip(sizes, pads, strict=True)]


@operator("window", "first_axis")
def window_mean(
    x: Array, counted: Sequence[tuple[ArrayLike, ArrayLike] | None], *, window: Window, first_axis: int
) -> Array:
    wide = widened_floats(x)
    if all(ends is None for ends in counted):
        total = _reduce(wide, window, first_axis, maximum=False, divisor=math.prod(window.kernel))
        return total.astype(x.dtype)
    total = window_sum(wide, window=window, first_axis=first_axis)
    count = jnp.ones((1,) * x.ndim, np.int32)
    for axis, (ends, taps, stride, dilation) in enumerate(
        zip(counted, window.kernel, window.strides, window.dilations, strict=True), first_axis
    ):
        if ends is None:
            count *= taps
            continue
        shape = [size if at == axis else 1 for at, size in enumerate(total.shape)]
        starts = lax.broadcasted_iota(np.int32, shape, axis) * stride
        first, last = (jnp.clip((end - starts + dilation - 1) // dilation, 0, taps) for end in ends)
        count *= last - first
    return rounded(exact_divide(total, jnp.maximum(count, 1).astype(total.dtype))).astype(x.dtype)


def norm(x: Array, p: float, add_up: Callable[[Array], Array]) -> Array:
    """The `p`-norm of the elements that `add_up` sums."""
    if not 0 < p < math.inf:
        raise ValueError(f"p must be a positive number, got {p}")
    total = add_up(jnp.abs(widened_floats(x)) ** p)
    safe = jnp.where(total == 0, 1, total)  # the root's slope is infinite at zero
    return jnp.where(total == 0, 0, jnp.sqrt(safe) if p == 2 else safe ** (1 / p)).astype(x.dtype)


@operator("p", "window", "first_axis")
def window_norm(x: Array, *, p: float, window: Window, first_axis: int) -> Array:
    return norm(x, p, functools.partial(window_sum, window=window, first_axis=first_axis))
