"""Convolution, in three steps that a caller with constant weights can take apart: describe, prepare, apply."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._conv.choice import LOWERINGS, choose
from jaxops._conv.problem import Problem, check_ranks, finished, split_shape
from jaxops._jit import operator
from jaxops._windows import PerAxis, Window


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    pads: PerAxis = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Array:
    """Convolve `x`, [batch, channels, *spatial], with `w`, [outputs, channels / groups, *kernel].

    The kernel is not flipped. `strides` and `dilations` are one number, or one for each spatial axis. `pads` is one
    number, or the zeros to put before each axis followed by those to put after each. With `channels_last`, `x` and
    the result are [batch, *spatial, channels], which is faster on a CPU; `w` keeps its layout.

    The lowering depends on the shapes and the device, and `use_schedule` can override it. Under Winograd's, an
    infinity or NaN in `x` turns a whole tile of the result, up to 4 by 4, into NaN.

    >>> jaxops.conv(jnp.array([[[1., 2., 3., 4.]]]), jnp.array([[[1., 10.]]]), pads=(1, 0))
    Array([[[10., 21., 32., 43.]]], dtype=float32)
    """
    check_ranks(np.shape(x), np.shape(w), groups)
    window = Window.checked(np.shape(w)[2:], strides, dilations, pads)
    problem = describe(x, w, window, groups, channels_last)
    lowering = choose(problem, constant=False)
    return _prepare_and_apply(x, w, bias, problem=problem, lowering=lowering, channels_last=channels_last)


def describe(x: Any, w: Any, window: Window, groups: int, channels_last: bool) -> Problem:
    """The problem for operands that have passed `check_ranks`."""
    batch, size, channels = split_shape(np.shape(x), channels_last)
    outputs, inputs = np.shape(w)[:2]
    if channels != inputs * groups:
        raise ValueError(f"w expects {inputs * groups} channels, in {groups} groups of {inputs}, but x has {channels}")
    return Problem(batch, size, channels, outputs, groups, window, jnp.result_type(x, w))


def prepare(w: Any, *, lowering: str, groups: int) -> Any:
    return LOWERINGS[lowering].prepare(w, groups) if w.size else w


@operator("problem", "lowering", "channels_last")
def apply(x: Any, prepared: Any, bias: Any, *, problem: Problem, lowering: str, channels_last: bool) -> Array:
    output_size = problem.window.output_sizes(problem.size)
    if problem.is_empty(output_size):
        y = jnp.zeros((problem.batch, *output_size, problem.out_channels), problem.dtype)
    else:
        x = (x if channels_last else jnp.moveaxis(x, 1, -1)).astype(problem.dtype)
        y = LOWERINGS[lowering].apply(x, prepared.astype(problem.dtype), problem)
    return finished(y, bias, problem, channels_last)


@operator("problem", "lowering", "channels_last")
def _prepare_and_apply(x: Any, w: Any, bias: Any, *, problem: Problem, lowering: str, channels_last: bool) -> Array:
    prepared = prepare(w.astype(problem.dtype), lowering=lowering, groups=problem.groups)
    return apply(x, prepared, bias, problem=problem, lowering=lowering, channels_last=channels_last)
