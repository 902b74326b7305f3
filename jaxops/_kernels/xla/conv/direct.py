"""XLA's own convolution, channels-last. On a GPU this is cuDNN."""

from collections.abc import Sequence

from jax import Array, lax

from jaxops._core.padding import Plain
from jaxops._core.windows import Window
from jaxops._kernels.precision import contraction_operands
from jaxops._kernels.problems import Conv


def fits(problem: Conv) -> bool:
    return True


def prepare(weights: Plain, groups: int) -> Plain:
    """[*kernel, in, out]"""
    return weights.transpose(*range(2, weights.ndim), 1, 0)


def channels_last_numbers(ndim: int) -> lax.ConvDimensionNumbers:
    activations = (0, ndim - 1, *range(1, ndim - 1))
    return lax.ConvDimensionNumbers(activations, (ndim - 1, ndim - 2, *range(ndim - 2)), activations)


def convolve(
    x: Array,
    weights: Array,
    window: Window,
    groups: int,
    numbers: lax.ConvDimensionNumbers | None,
    spread: Sequence[int] | None = None,
) -> Array:
    """`spread` puts the elements of `x` that far apart first."""
    (x, weights), precision = contraction_operands(x, weights)
    return lax.conv_general_dilated(
        x, weights, window.strides, window.pads, spread, window.dilations, numbers, groups, precision=precision
    )


def apply(x: Array, weights: Array, problem: Conv) -> Array:
    return convolve(x, weights, problem.window, problem.groups, channels_last_numbers(x.ndim))
