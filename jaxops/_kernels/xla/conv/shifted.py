"""Depthwise convolution as a sum of shifted products, which XLA fuses into one pass over the input."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.padding import Plain
from jaxops._kernels.problems import MOST_TAPS, Conv
from jaxops._primitives.precision import contraction_operands


def fits(problem: Conv) -> bool:
    return problem.in_channels == problem.groups and problem.taps <= MOST_TAPS


def prepare(weights: Plain, groups: int) -> Plain:
    """[taps, multiplier, channels]. The channels are innermost because a multiplier is too short to vectorise."""
    return weights.reshape(groups, weights.shape[0] // groups, -1).transpose(2, 1, 0)


def apply(x: Array, weights: Array, problem: Conv) -> Array:
    x, weights = (operand.astype(problem.accumulator) for operand in contraction_operands(x, weights)[0])
    if weights.shape[1] == 1:
        weights = weights[:, 0]
    else:
        x = x[..., None, :]
    products = (tap * lax.broadcast_to_rank(weights[at], x.ndim) for at, tap in enumerate(problem.window.taps(x)))
    y = functools.reduce(jnp.add, products)
    return y if weights.ndim == 2 else jnp.swapaxes(y, -1, -2).reshape(*y.shape[:-2], problem.out_channels)
