"""A transposed convolution as XLA's own, over an input with zeros between its elements."""

import dataclasses

from jax import Array

from jaxops._core.padding import Plain
from jaxops._kernels.problems import Conv
from jaxops._kernels.xla.conv import direct


def fits(problem: Conv) -> bool:
    return True


def prepare(weights: Plain, groups: int) -> Plain:
    """The weights of the plain convolution: flipped, and with each group's inputs and outputs swapped."""
    inputs, outputs, *kernel = weights.shape
    weights = weights.reshape(groups, inputs // groups, outputs, -1)[..., ::-1]
    return direct.prepare(weights.swapaxes(1, 2).reshape(groups * outputs, inputs // groups, *kernel), groups)


def apply(x: Array, weights: Array, problem: Conv) -> Array:
    window = problem.window
    axes = zip(window.pads, window.spans, strict=True)
    pads = tuple((span - 1 - before, span - 1 - after) for (before, after), span in axes)
    dense = dataclasses.replace(window, strides=(1,) * len(pads), pads=pads)
    return direct.convolve(x, weights, dense, problem.groups, direct.channels_last_numbers(x.ndim), window.strides)
