"""XLA's own convolution, channels-last. On a GPU this is cuDNN."""

from collections.abc import Sequence

from jax import Array, lax

from jaxops._core.padding import Plain
from jaxops._core.settings import current_platform
from jaxops._core.windows import Window
from jaxops._kernels.problems import Conv
from jaxops._primitives.precision import contraction_operands


def fits(problem: Conv) -> bool:
    return True


def _weight_axes(ndim: int) -> tuple[int, ...]:
    """The order in which the device reads the axes of [out, in, *kernel]. XLA would make it so in every call."""
    return (0, *range(2, ndim), 1) if current_platform() == "gpu" else (*range(2, ndim), 1, 0)


def prepare(weights: Plain, groups: int) -> Plain:
    return weights.transpose(_weight_axes(weights.ndim))


def channels_last_numbers(ndim: int) -> lax.ConvDimensionNumbers:
    activations = (0, ndim - 1, *range(1, ndim - 1))
    return lax.ConvDimensionNumbers(activations, tuple(map(_weight_axes(ndim).index, range(ndim))), activations)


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
