"""Pooling and resampling, along any axes."""

import dataclasses
import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arithmetic import exact_divide, rounded
from jaxops._core.operation import Operation, Shaped, typed
from jaxops._core.padding import Plain, replace
from jaxops._core.settings import current_platform
from jaxops._core.windows import Window

_MOST_TAPS = 16  # for one pass of shifted slices, which XLA vectorises on a CPU as it does not reduce_window
_MOST_UNROLLED_TAPS = 8


@dataclasses.dataclass(frozen=True)
class Pool(Operation):
    """The maximum of each place of a window, or its sum over `divisor`. The window has all the axes of `x`."""

    window: Window
    maximum: bool
    divisor: int = 1

    def result(self, x: Shaped) -> Shaped:
        return typed(self.window.output_sizes(x.shape), x.dtype)

    def is_per_sample(self, x: Shaped) -> bool:
        return 0 not in self.window.sliding_axes

    def define(self, x: Array) -> Array:
        y = self._reduced(x)
        return y if self.divisor == 1 else rounded(exact_divide(y, np.array(self.divisor, y.dtype)))

    def _reduced(self, x: Array) -> Array:
        window, on_cpu, is_float = self.window, current_platform() == "cpu", jnp.issubdtype(x.dtype, jnp.floating)
        least = -np.inf if is_float else x.dtype != bool and jnp.iinfo(x.dtype).min
        combine, identity = lax.max if self.maximum else lax.add, np.asarray(least if self.maximum else 0, x.dtype)
        # JAX has no gradient for a dilated reduce_window of max.
        if (on_cpu and max(window.kernel) <= _MOST_TAPS) or (self.maximum and max(window.dilations) > 1):
            is_small = math.prod(window.kernel) <= _MOST_TAPS
            for axis, part in [(0, window)] if is_small else [(at, window.along([at])) for at in window.sliding_axes]:
                x = functools.reduce(combine, part.taps(x, identity, first_axis=axis))
            return x
        geometry = (window.kernel, window.strides, window.pads, None, window.dilations)
        y = lax.reduce_window(x, identity, combine, *geometry)
        if on_cpu and self.maximum and is_float:  # a long max can lose a NaN there
            y = jnp.where(lax.reduce_window(jnp.isnan(x), False, lax.bitwise_or, *geometry), jnp.nan, y)
        return y


@dataclasses.dataclass(frozen=True)
class Blend(Operation):
    """Weighted sums of the slices along `axis`, by tables of [taps, results]."""

    axis: int

    def result(self, x: Shaped, indices: Shaped, weights: Shaped) -> Shaped:
        return typed(replace(x.shape, self.axis, indices.shape[1]), x.dtype)

    def is_per_sample(self, *operands: Shaped) -> bool:
        return self.axis > 0

    def define(self, x: Array, indices: Array, weights: Array) -> Array:
        def term(index: Array, weight: Array) -> Array:
            spread = along(weight.astype(x.dtype), self.axis, x.ndim)
            # Spare taps, whose number depends on padding, must not spread a NaN.
            return jnp.where(spread == 0, 0, jnp.take(x, index, self.axis, mode="clip")) * spread

        if len(indices) > _MOST_UNROLLED_TAPS:
            return term(indices, weights).sum(self.axis)
        return functools.reduce(jnp.add, map(term, indices, weights))


def along(table: Plain, axis: int, ndim: int) -> Plain:
    """`table`, in the place of one axis of an array of `ndim` dimensions."""
    return table.reshape((1,) * axis + table.shape + (1,) * (ndim - axis - 1))
