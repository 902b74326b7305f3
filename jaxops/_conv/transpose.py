"""Transposed convolution, in the same three steps as `forward`.

`inner` names the lowering of the sub-pixel form's ordinary convolution, and is None for the direct form.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._conv import dilated, forward, subpixel
from jaxops._conv.choice import LOWERINGS, choose_transposed
from jaxops._conv.problem import Problem, check_ranks, finished, split_shape
from jaxops._jit import operator
from jaxops._windows import PerAxis, Window, per_axis


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    pads: PerAxis = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    channels_last: bool = False,
) -> Array:
    """The transpose of `conv` with the same options, so `w` is [channels, outputs / groups, *kernel].

    Each element of `x` adds a copy of the kernel to the result, `strides` apart. `pads` are then cut off, and
    `output_padding` elements are added at the end of each axis.

    >>> jaxops.conv_transpose(jnp.array([[[1., 2.]]]), jnp.array([[[1., 10., 100.]]]), strides=2)
    Array([[[  1.,  10., 102.,  20., 200.]]], dtype=float32)
    """
    check_ranks(np.shape(x), np.shape(w), groups)
    window = Window.checked(np.shape(w)[2:], strides, dilations, pads)
    extras = per_axis("output_padding", output_padding, len(window.kernel), least=0)
    problem = describe(x, w, window, extras, groups, channels_last)
    inner = choose_transposed(problem)
    return _prepare_and_apply(x, w, bias, problem=problem, inner=inner, channels_last=channels_last)


def describe(x: Any, w: Any, window: Window, extras: Sequence[int], groups: int, channels_last: bool) -> Problem:
    """The problem for operands that have passed `check_ranks`. `extras` is the output padding."""
    batch, size, channels = split_shape(np.shape(x), channels_last)
    inputs, outputs = np.shape(w)[:2]
    if channels != inputs:
        raise ValueError(f"w expects {inputs} channels, but x has {channels}")
    pads = [(before, after - extra) for (before, after), extra in zip(window.pads, extras, strict=True)]
    return Problem(batch, size, channels, outputs * groups, groups, window.with_pads(pads), jnp.result_type(x, w))


def prepare(w: Any, *, inner: str | None, groups: int, strides: Sequence[int]) -> Any:
    if inner is None:
        return dilated.prepare(w, groups) if w.size else w
    return forward.prepare(subpixel.inner_weights(w, groups, strides), lowering=inner, groups=groups)


@operator("problem", "inner", "channels_last")
def apply(x: Any, prepared: Any, bias: Any, *, problem: Problem, inner: str | None, channels_last: bool) -> Array:
    output_size = problem.window.transposed_sizes(problem.size)
    x, prepared = (x if channels_last else jnp.moveaxis(x, 1, -1)).astype(problem.dtype), prepared.astype(problem.dtype)
    if problem.is_empty(output_size):
        y = jnp.zeros((problem.batch, *output_size, problem.out_channels), problem.dtype)
    elif inner is None:
        y = dilated.apply(x, prepared, problem)
    else:
        y = subpixel.interleave(LOWERINGS[inner].apply(x, prepared, subpixel.inner_problem(problem)), problem)
    return finished(y, bias, problem, channels_last)


@operator("problem", "inner", "channels_last")
def _prepare_and_apply(x: Any, w: Any, bias: Any, *, problem: Problem, inner: str | None, channels_last: bool) -> Array:
    prepared = prepare(w.astype(problem.dtype), inner=inner, groups=problem.groups, strides=problem.window.strides)
    return apply(x, prepared, bias, problem=problem, inner=inner, channels_last=channels_last)
