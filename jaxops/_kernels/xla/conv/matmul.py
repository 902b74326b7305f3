"""Convolution as one matrix product, of the input's patches and the weights. A 1x1 kernel needs no patches."""

import math

import jax.numpy as jnp
from jax import Array

from jaxops._core.padding import Plain
from jaxops._core.windows import Window
from jaxops._kernels.problems import MOST_TAPS, Conv
from jaxops._primitives.precision import contraction_operands


def fits(problem: Conv) -> bool:
    return _slices(problem) <= MOST_TAPS


def _slices(problem: Conv) -> int:
    return problem.taps // math.prod(problem.window.strides) if is_blocked(problem) else problem.taps


def is_blocked(problem: Conv) -> bool:
    """Whether a patch is made of whole strides, as in a frame of audio or a patch embedding.

    Each stride is then one run of elements, so a few slices take the place of one for each tap.
    """
    window = problem.window
    whole = all(size % stride == 0 for size, stride in zip(window.kernel, window.strides, strict=True))
    ordered = len(window.kernel) == 1 or window.kernel == window.strides
    return whole and ordered and {*window.dilations, problem.groups} == {1} and max(window.strides) > 1


def _blocked_patches(x: Array, problem: Conv) -> Array:
    window, rank = problem.window, len(problem.size)
    steps = tuple(size // stride for size, stride in zip(window.kernel, window.strides, strict=True))
    counts = [count + step - 1 for count, step in zip(window.output_sizes(problem.size), steps, strict=True)]
    axes = list(zip(counts, window.strides, strict=True))
    x = window.pad(x)[(slice(None), *(slice(count * stride) for count, stride in axes))]
    x = x.reshape(problem.batch, *(each for axis in axes for each in axis), problem.in_channels)
    x = x.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1)
    x = x.reshape(problem.batch, *counts, math.prod(window.strides) * problem.in_channels)
    return jnp.concatenate(list(Window.checked(steps).taps(x)), -1)


def prepare(weights: Plain, groups: int) -> Plain:
    """[taps * in, out], after an axis of groups if there are several."""
    outputs, inputs = weights.shape[0] // groups, weights.shape[1]
    matrices = weights.reshape(groups, outputs, inputs, -1).transpose(0, 3, 2, 1).reshape(groups, -1, outputs)
    return matrices if groups > 1 else matrices[0]


def apply(x: Array, weights: Array, problem: Conv) -> Array:
    (x, weights), precision = contraction_operands(x, weights)
    window, groups, first_axis = problem.window, problem.groups, weights.ndim - 1
    if groups > 1:
        x = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, -1), -2, 0)
    if is_blocked(problem):
        patches = _blocked_patches(x, problem)
    else:
        patches = jnp.concatenate(list(window.taps(x, first_axis=first_axis)), -1)
    rows = patches.reshape(*weights.shape[:-2], -1, patches.shape[-1])
    y = jnp.matmul(rows, weights, precision=precision, preferred_element_type=problem.accumulator)
    y = jnp.moveaxis(y, 0, 1) if groups > 1 else y
    return y.reshape(problem.batch, *window.output_sizes(problem.size), problem.out_channels)
