"""XLA's own convolution, channels-last. On a GPU this is cuDNN."""

from typing import Any

from jax import Array, lax

from jaxops._contraction import contraction_operands
from jaxops._conv.problem import Problem


def fits(problem: Problem) -> bool:
    return True


def prepare(weights: Any, groups: int) -> Any:
    """[*kernel, in, out]"""
    return weights.transpose(*range(2, weights.ndim), 1, 0)


def channels_last_numbers(ndim: int) -> lax.ConvDimensionNumbers:
    activations = (0, ndim - 1, *range(1, ndim - 1))
    return lax.ConvDimensionNumbers(activations, (ndim - 1, ndim - 2, *range(ndim - 2)), activations)


def convolve(x: Array, weights: Array, problem: Problem, numbers: lax.ConvDimensionNumbers | None) -> Array:
    (x, weights), precision = contraction_operands(x, weights)
    window = problem.window
    return lax.conv_general_dilated(
        x, weights, window.strides, window.pads, None, window.dilations, numbers, problem.groups, precision=precision
    )


def apply(x: Array, weights: Array, problem: Problem) -> Array:
    return convolve(x, weights, problem, channels_last_numbers(x.ndim))
