"""XLA's own convolution, channels-first. Between two such layers, the transposes cancel."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.padding import Plain
from jaxops._kernels.problems import Conv
from jaxops._kernels.xla.conv.direct import convolve


def fits(problem: Conv) -> bool:
    return True


def prepare(weights: Plain, groups: int) -> Plain:
    return weights


def apply(x: Array, weights: Array, problem: Conv) -> Array:
    return jnp.moveaxis(convolve(jnp.moveaxis(x, -1, 1), weights, problem.window, problem.groups, None), 1, -1)
