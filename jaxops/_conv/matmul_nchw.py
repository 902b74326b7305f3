"""Convolution as one matrix product, channels-first, so that the weights are used as they are stored.

It suits wide layers whose weights change from call to call, where moving those costs more than moving the input.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._contraction import contraction_operands
from jaxops._conv.problem import MOST_TAPS, Problem
from jaxops._materialize import materialized


def fits(problem: Problem) -> bool:
    return problem.groups == 1 and 1 < problem.taps <= MOST_TAPS


def prepare(weights: Any, groups: int) -> Any:
    """[out, in * taps]"""
    return weights.reshape(weights.shape[0], -1)


def apply(x: Array, weights: Array, problem: Problem) -> Array:
    (x, weights), precision = contraction_operands(x, weights)
    patches = jnp.stack(list(problem.window.taps(jnp.moveaxis(x, -1, 0), first_axis=2)), 1)
    columns = patches.reshape(weights.shape[1], -1)
    y = jnp.matmul(weights, columns, precision=precision, preferred_element_type=problem.accumulator)
    y = materialized(y)  # XLA would fold the transpose into the product, and then use a slower kernel
    return y.T.reshape(*patches.shape[2:], problem.out_channels)
