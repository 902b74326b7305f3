"""Convolutions of images that have their channels last."""

import dataclasses
from collections.abc import Sequence
from typing import TypedDict, Unpack, cast

import numpy as np
from jax import Array

from jaxops._core.padded import Tensor
from jaxops._core.padding import Plain, padded, raw
from jaxops._core.size import Size, resolved
from jaxops._core.sliding import Pads
from jaxops._core.weights import prepared
from jaxops._core.windows import PerAxis
from jaxops._kernels.cpu.conv import Activated, Depthwise, can_activate, can_fuse
from jaxops._kernels.epilogue import Epilogue, with_bias
from jaxops._kernels.problems import Codes, Conv
from jaxops._ops.conv_plan import ConvPlan, Images, check_bias, plan_conv, plan_conv_transpose, plan_quantized_conv
from jaxops._ops.layers.identity import Identity
from jaxops._ops.layers.integers import single
from jaxops._ops.layers.pending import Launch, Output, Pending, computed, has_true_sizes, launch, true_sizes


class WindowOptions(TypedDict):
    """How a window slides, as `conv` and the pools take it."""

    strides: PerAxis
    pads: Pads
    dilations: PerAxis


def conv_layer(x: Output, w: Plain, bias: Array | None, *, groups: int, **window: Unpack[WindowOptions]) -> Output:
    """`conv`. If `x` is a depthwise layer or an activation that is pending, one kernel may compute both."""
    plan = plan_conv(_images(x), w, groups=groups, constant=isinstance(w, np.ndarray), **window)
    problem = plan.problem
    # With wide dilations, most of a window can lie in the pads.
    if problem.constant and max(problem.window.dilations) > 1 and prepared(_is_finite, w):
        plan = plan._replace(problem=dataclasses.replace(problem, finite=True))
    return _float_layer(plan, x, w, bias)


def _is_finite(weights: np.ndarray) -> bool:
    """Also once they are rounded to 16 bits."""
    return bool((np.abs(weights) <= np.finfo(np.float16).max).all())


def conv_transpose_layer(
    x: Tensor,
    w: Plain,
    bias: Array | None,
    *,
    groups: int,
    output_padding: PerAxis = 0,
    output_sizes: Sequence[int] | None = None,
    **window: Unpack[WindowOptions],
) -> Output:
    """`conv_transpose`. With `output_sizes`, `pads` says only on which side an odd element is cut."""
    plan = plan_conv_transpose(
        _images(x),
        w,
        groups=groups,
        output_padding=output_padding,
        output_sizes=output_sizes,
        constant=isinstance(w, np.ndarray),
        **window,
    )
    return _float_layer(plan, x, w, bias)


def quantized_conv_layer(
    x: Output,
    w: Plain,
    x_zero_point: Array | None,
    w_zero_point: Plain | None,
    *,
    groups: int,
    **window: Unpack[WindowOptions],
) -> Output:
    """`quantized_conv`."""
    zero, constant = None if x_zero_point is None else single(x_zero_point, "x_zero_point"), isinstance(w, np.ndarray)
    plan = plan_quantized_conv(_images(x), w, zero, w_zero_point, groups=groups, constant=constant, **window)
    weights = prepared(plan.kernel.prepare, w, w_zero_point, problem=plan.problem.of_weights)
    return _layer(plan, x, weights, (), zero_point=zero, is_integer=True)


def _images(x: Output) -> Images:
    return Images(x.shape, x.held if isinstance(x, Pending) else raw(x).shape, x.dtype)


def _float_layer(plan: ConvPlan, x: Output, w: Plain, bias: Array | None) -> Output:
    check_bias(bias, plan.problem.out_channels)
    return _layer(plan, x, prepared(plan.kernel.prepare, w, problem=plan.problem.of_weights), with_bias(bias))


def _layer(
    plan: ConvPlan,
    x: Output,
    weights: object,
    bias: Epilogue,
    *,
    zero_point: Array | None = None,
    is_integer: bool = False,
) -> Output:
    kernel, problem, placement = plan
    is_open = any(isinstance(resolved(size), Size) for size in x.shape[1:-1])
    if placement.delays or (is_open and not has_true_sizes(x)):  # the kernel cannot be told where `x` ends
        filled = placement.input(computed(x), 0 if zero_point is None else zero_point)
        x = padded(filled, (x.shape[0], *filled.shape[1:]))
    data: Array | Activated | Depthwise
    before, steps = (x.compute, x.epilogue) if isinstance(x, Pending) else (None, ())
    if (
        isinstance(before, Launch)
        and isinstance(before.problem, Conv)
        and can_fuse(before.kernel, before.problem, steps, kernel, problem)
    ):
        data = Depthwise(cast(Array, before.x), cast(Array, before.prepared), steps, before.sizes, before.problem)
        sizes = None
    elif isinstance(before, Identity) and can_activate(steps, kernel, problem):
        data, sizes = Activated(before.x, *steps), true_sizes(x)
    else:
        data, sizes = raw(computed(x)), true_sizes(x)
    compute = Launch(kernel, problem, Codes(data, zero_point) if is_integer else data, weights, sizes)  # type: ignore[arg-type]
    shape, held = placement.outline(problem.result_shape)
    if held != problem.result_shape:
        return placement.result(compute(bias))
    result = Pending(compute, held, shape, np.dtype(np.int32) if is_integer else problem.dtype, bias)
    return launch(result, is_native=kernel.is_native)
