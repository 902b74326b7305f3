"""A transposed convolution as an ordinary one, with a set of outputs for each phase of the stride.

Interleaving those sets gives the result, and none of the zeros that the direct lowering inserts is multiplied.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.padding import Plain
from jaxops._core.windows import Window
from jaxops._kernels.problems import Conv


def fits(problem: Conv) -> bool:
    window = problem.window
    return all(1 in pair for pair in zip(window.strides, window.dilations, strict=True))


def inner_problem(problem: Conv) -> Conv:
    """The ordinary convolution, at just the places that the pads do not cut off altogether."""
    window = problem.window
    kernel = tuple(-(-size // stride) for size, stride in zip(window.kernel, window.strides, strict=True))
    inner = Window(kernel, (1,) * len(kernel), window.dilations, ())
    axes = zip(window.pads, window.spans, inner.spans, window.strides, strict=False)  # `of_weights` has no pads
    pads = [
        (inner_span - 1 - before // stride, (span - 1 - after) // stride)
        for (before, after), span, inner_span, stride in axes
    ]
    outputs = problem.out_channels * math.prod(window.strides)
    return dataclasses.replace(problem, out_channels=outputs, window=inner.with_pads(pads), transposed=False)


def inner_weights(weights: Plain, groups: int, strides: Sequence[int]) -> Plain:
    """The ordinary convolution's weights, with its outputs in the order [group, *phases, output]."""
    xp, rank = np if isinstance(weights, np.ndarray) else jnp, len(strides)
    axes = list(zip(weights.shape[2:], strides, strict=True))
    weights = xp.pad(weights, [(0, 0), (0, 0), *((0, -size % stride) for size, stride in axes)])
    split = [each for size, stride in axes for each in (-(-size // stride), stride)]
    weights = weights.reshape(groups, -1, weights.shape[1], *split)
    taps, phases = tuple(range(3, 3 + 2 * rank, 2)), range(4, 3 + 2 * rank, 2)
    return xp.flip(weights, taps).transpose(0, *phases, 2, 1, *taps).reshape(-1, weights.shape[1], *split[::2])


def interleave(y: Array, problem: Conv) -> Array:
    """The result, from that of the ordinary convolution."""
    window, rank, places = problem.window, len(problem.size), y.shape[1:-1]
    y = y.reshape(*y.shape[:-1], problem.groups, *window.strides, problem.out_channels // problem.groups)
    y = y.transpose(0, *(each for axis in range(1, rank + 1) for each in (axis, axis + rank + 1)), rank + 1, y.ndim - 1)
    lengths = (count * stride for count, stride in zip(places, window.strides, strict=True))
    y = y.reshape(problem.batch, *lengths, problem.out_channels)
    axes = zip(window.pads, window.strides, window.transposed_sizes(problem.size), strict=True)
    return y[(slice(None), *(slice(before % stride, before % stride + size) for (before, _), stride, size in axes))]
