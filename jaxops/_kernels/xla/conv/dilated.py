"""A transposed convolution as XLA's own, over an input with zeros between its elements."""

import dataclasses

from jax import Array, lax

from jaxops._core.padding import Plain
from jaxops._core.settings import current_platform
from jaxops._kernels.problems import Conv
from jaxops._kernels.xla.conv import direct


def fits(problem: Conv) -> bool:
    return True


def _suits_cudnn(groups: int) -> bool:
    """cuDNN multiplies none of the zeros, but XLA calls it only if it sees the weights being flipped."""
    return current_platform() == "gpu" and groups == 1


def prepare(weights: Plain, groups: int) -> Plain:
    """The weights of the plain convolution: flipped, and with each group's inputs and outputs swapped."""
    if _suits_cudnn(groups):
        return direct.prepare(weights, groups)  # `apply` flips and swaps them
    inputs, outputs, *kernel = weights.shape
    weights = weights.reshape(groups, inputs // groups, outputs, -1)[..., ::-1]
    return direct.prepare(weights.swapaxes(1, 2).reshape(groups * outputs, inputs // groups, *kernel), groups)


def apply(x: Array, weights: Array, problem: Conv) -> Array:
    if _suits_cudnn(problem.groups):
        weights = lax.rev(weights, range(1, weights.ndim - 1)).swapaxes(0, -1)
    window = problem.window
    dense = dataclasses.replace(window, strides=(1,) * len(window.pads), pads=window.opposite_pads)
    return direct.convolve(x, weights, dense, problem.groups, direct.channels_last_numbers(x.ndim), window.strides)
