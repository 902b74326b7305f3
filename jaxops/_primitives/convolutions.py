"""Convolutions of [batch, *spatial, channels]. With true sizes, what lies beyond them counts as zero."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.operation import Operation, Shaped, typed
from jaxops._core.true_sizes import cleared
from jaxops._core.windows import Window
from jaxops._primitives.epilogue import finish, with_bias
from jaxops._primitives.precision import contraction_operands
from jaxops._primitives.products import centred_codes


def _result_shape(x: Shaped, weights: Shaped, window: Window, groups: int, transposed: bool) -> tuple[int, ...]:
    sizes = (window.transposed_sizes if transposed else window.output_sizes)(x.shape[1:-1])
    return (x.shape[0], *sizes, weights.shape[1] * groups if transposed else weights.shape[0])


def _sums(x: Array, weights: Array, window: Window, groups: int, transposed: bool) -> Array:
    if 0 in (*x.shape, *(shape := _result_shape(x, weights, window, groups, transposed))):
        return jnp.zeros(shape, x.dtype)
    (x, weights), precision = contraction_operands(x, weights)
    strides, spread, pads = window.strides, None, window.pads
    if transposed:
        weights = lax.rev(weights, range(2, weights.ndim)).reshape(groups, -1, *weights.shape[1:])
        weights = weights.swapaxes(1, 2).reshape(shape[-1], -1, *window.kernel)
        strides, spread, pads = (1,) * len(pads), strides, window.opposite_pads
    images = (0, x.ndim - 1, *range(1, x.ndim - 1))
    numbers = lax.ConvDimensionNumbers(images, tuple(range(x.ndim)), images)
    return lax.conv_general_dilated(
        x, weights, strides, pads, spread, window.dilations, numbers, groups, precision=precision
    )


@dataclasses.dataclass(frozen=True)
class Convolution(Operation):
    """Its weights are those of `jaxops.conv` or `conv_transpose`. Only the pass sets `channels_first`."""

    window: Window
    groups: int
    transposed: bool = False
    channels_first: bool = False

    def result(self, x: Shaped, weights: Shaped, *_: Shaped | None) -> Shaped:
        if not self.channels_first:
            return typed(_result_shape(x, weights, self.window, self.groups, self.transposed), x.dtype)
        return typed((x.shape[0], weights.shape[0], *self.window.output_sizes(x.shape[2:])), x.dtype)

    def is_per_sample(self, x: Shaped, weights: Shaped, bias: Shaped | None, *sizes: Shaped | None) -> bool:
        return not sizes

    def define(self, x: Array, weights: Array, bias: Array | None, *sizes: Array | None) -> Array:
        y = _sums(cleared(x, sizes), weights, self.window, self.groups, self.transposed)
        return finish(y, with_bias(bias), x.dtype)


@dataclasses.dataclass(frozen=True)
class IntegerConvolution(Operation):
    """The exact sums for 8-bit codes. `x` has one zero point, and the weights one, or one for each output channel."""

    window: Window
    groups: int

    def result(self, x: Shaped, weights: Shaped, *_: Shaped | None) -> Shaped:
        return typed(_result_shape(x, weights, self.window, self.groups, False), np.int32)

    def is_per_sample(self, *operands: Shaped | None) -> bool:
        return len(operands) == 4

    def define(
        self, x: Array, weights: Array, x_zero_point: Array | None, w_zero_point: Array | None, *sizes: Array | None
    ) -> Array:
        by_output = None if w_zero_point is None else w_zero_point.reshape(-1, *[1] * (weights.ndim - 1))
        x, weights = cleared(centred_codes(x, x_zero_point), sizes), centred_codes(weights, by_output)
        return _sums(x, weights, self.window, self.groups, False)


@dataclasses.dataclass(frozen=True)
class WeightGradient(Operation):
    """The cotangent of a convolution's weights, from its input and its result's cotangent.

    It is [outputs, *kernel, inputs of a group].
    """

    window: Window
    groups: int

    def result(self, x: Shaped, cotangent: Shaped) -> Shaped:
        return typed((cotangent.shape[-1], *self.window.kernel, x.shape[-1] // self.groups), x.dtype)

    def define(self, x: Array, cotangent: Array) -> Array:
        def convolve(weights: Array) -> Array:
            return _sums(x, jnp.moveaxis(weights, -1, 1), self.window, self.groups, False)

        return jax.linear_transpose(convolve, self.result(x, cotangent))(cotangent)[0]
