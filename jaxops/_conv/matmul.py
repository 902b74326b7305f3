"""Convolution as one matrix product, of the input's patches and the weights. A 1x1 kernel needs no patches."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._contraction import contraction_operands
from jaxops._conv.problem import MOST_TAPS, Problem
from jaxops._dense import times_transposed


def fits(problem: Problem) -> bool:
    return problem.taps <= MOST_TAPS


def prepare(weights: Any, groups: int) -> Any:
    """[out, taps * in], after an axis of groups if there are several."""
    outputs, inputs = weights.shape[0] // groups, weights.shape[1]
    matrices = weights.reshape(groups, outputs, inputs, -1).transpose(0, 1, 3, 2).reshape(groups, outputs, -1)
    return matrices[0] if groups == 1 else matrices


def apply(x: Array, weights: Array, problem: Problem) -> Array:
    (x, weights), precision = contraction_operands(x, weights)
    window, groups, first_axis = problem.window, problem.groups, weights.ndim - 1
    if groups > 1:
        x = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, -1), -2, 0)
    patches = jnp.concatenate(list(window.taps(x, first_axis=first_axis)), -1)
    rows = patches.reshape(*weights.shape[:-2], -1, patches.shape[-1])
    if groups == 1:
        y = times_transposed(rows, weights)
    else:
        y = jnp.moveaxis(
            jnp.matmul(rows, weights.mT, precision=precision, preferred_element_type=problem.accumulator), 0, 1
        )
    return y.reshape(problem.batch, *window.output_sizes(problem.size), problem.out_channels)
