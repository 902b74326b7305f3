"""Convolution, its transpose, and its form for 8-bit codes."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, is_padded, padded, raw
from jaxops._core.rules import aware
from jaxops._core.sliding import Pads
from jaxops._core.windows import PerAxis
from jaxops._kernels.cpu.layout import move_channels
from jaxops._kernels.cpu.planes import apply_to_planes, suits_planes
from jaxops._kernels.epilogue import with_bias
from jaxops._kernels.interface import Kernel
from jaxops._kernels.problems import Codes, Conv
from jaxops._ops.conv_plan import ConvPlan, Images, check_bias, plan_conv, plan_conv_transpose, plan_quantized_conv


def conv(
    x: TensorLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Tensor:
    """Convolve `x`, [batch, channels, *spatial], with `w`, [outputs, channels / groups, *kernel].

    The kernel is not flipped. The lowering depends on the shapes and the device, and `use_schedule` can override it.

    Args:
        strides, dilations: one number, or one for each spatial axis.
        pads: one number, or the zeros to put before each axis followed by those to put after each. "SAME" pads so that
            an axis gets `ceil(size / stride)` results, with an odd zero at the end. "SAME_LOWER" puts that one at the
            start, and "VALID" is no padding.
        channels_last: `x` and the result are [batch, *spatial, channels], which is faster on a CPU. `w` stays as it is.

    >>> jaxops.conv(jnp.array([[[1., 2., 3., 4.]]]), jnp.array([[[1., 10.]]]), pads=(1, 0))
    Array([[[10., 21., 32., 43.]]], dtype=float32)
    >>> jaxops.conv(jnp.array([[[1., 2., 3., 4.]]]), jnp.array([[[1., 10.]]]), pads="SAME")
    Array([[[21., 32., 43.,  4.]]], dtype=float32)
    """
    options = {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups}
    return _run(x, w, bias, planner=plan_conv, options=tuple(options.items()), channels_last=channels_last)


def conv_transpose(
    x: TensorLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    channels_last: bool = False,
) -> Tensor:
    """The transpose of `conv` with the same options, so `w` is [channels, outputs / groups, *kernel].

    Each element of `x` adds a copy of the kernel to the result, `strides` apart. `pads` are then cut off, and
    `output_padding` elements are added at the end of each axis. With "SAME", an axis gets `size * stride` results.

    >>> jaxops.conv_transpose(jnp.array([[[1., 2.]]]), jnp.array([[[1., 10., 100.]]]), strides=2)
    Array([[[  1.,  10., 102.,  20., 200.]]], dtype=float32)
    """
    options = {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups}
    options["output_padding"] = output_padding
    return _run(x, w, bias, planner=plan_conv_transpose, options=tuple(options.items()), channels_last=channels_last)


def quantized_conv(
    x: TensorLike,
    w: ArrayLike,
    x_zero_point: ArrayLike | None = None,
    w_zero_point: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Tensor:
    """`conv(x - x_zero_point, w - w_zero_point)` for int8 or uint8 operands, exactly, as int32.

    A zero point is one number of its operand's type; that of `w` may also be one for each output channel. Multiply
    the result by both scales to get real numbers.

    >>> jaxops.quantized_conv(jnp.array([[[255, 0, 9]]], jnp.uint8), jnp.array([[[-128, 127]]], jnp.int8), 1)
    Array([[[-32639,   1144]]], dtype=int32)
    """
    options = {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups}
    zero_points = [_as_code(*each) for each in ((x_zero_point, x), (w_zero_point, w))]
    return _run(
        x,
        w,
        None,
        zero_points,
        planner=plan_quantized_conv,
        options=tuple(options.items()),
        channels_last=channels_last,
    )


def _as_code(zero_point: ArrayLike | None, codes: TensorLike) -> Tensor | None:
    if isinstance(zero_point, int):
        return jnp.asarray(np.array(zero_point, as_tensor(codes).dtype))
    return None if zero_point is None else as_tensor(zero_point)


def _run(*arrays: Any, **options: Any) -> Tensor:
    """Plain arrays are planned outside `jit`, so that a schedule function sees every call."""
    return (_padded_convolution if any(map(is_padded, arrays)) else _convolution)(*arrays, **options)


def _convolution(
    x: TensorLike,
    w: ArrayLike,
    bias: ArrayLike | None,
    zero_points: list[Array | None] | None = None,
    *,
    planner: Callable[..., ConvPlan],
    options: tuple[tuple[str, object], ...],
    channels_last: bool,
) -> Tensor:
    dtype = as_tensor(x).dtype if zero_points else jnp.result_type(raw(x), raw(w))
    images, weights = as_tensor(x), as_tensor(w)
    moves = not channels_last and images.ndim > 2
    order = [0, *range(2, images.ndim), 1] if moves else range(images.ndim)
    shape, held = tuple(images.shape[axis] for axis in order), tuple(raw(images).shape[axis] for axis in order)
    plan = planner(Images(shape, held, dtype), weights, *(zero_points or ()), **dict(options))
    check_bias(bias, plan.problem.out_channels)
    run = functools.partial(_convolve, kernel=plan.kernel, problem=plan.problem)
    if not is_padded(images) and not plan.placement.delays:
        return run(raw(images), raw(weights), bias, zero_points, moves=moves)
    zero = 0 if not zero_points or zero_points[0] is None else zero_points[0].reshape(())
    data = plan.placement.input(padded(move_channels(raw(images), last=True), shape) if moves else images, zero)
    y = plan.placement.result(run(data, raw(weights), bias, zero_points, moves=False))
    return padded(move_channels(raw(y), last=False), (y.shape[0], y.shape[-1], *y.shape[1:-1])) if moves else y


_padded_convolution = operator("planner", "options", "channels_last", padding=aware)(_convolution)


@operator("kernel", "problem", "moves")
def _convolve(
    x: Array,
    w: Array,
    bias: ArrayLike | None,
    zero_points: list[Array | None] | None,
    *,
    kernel: Kernel[Conv],
    problem: Conv,
    moves: bool,
) -> Array:
    is_depthwise = moves and zero_points is None and kernel.name == "depthwise" and x.dtype == problem.dtype
    if is_depthwise and suits_planes(x.shape, x.dtype, problem.groups, len(w), problem.window.strides[-1]):
        return apply_to_planes(x, w, None if bias is None else jnp.asarray(bias), problem)
    x = (move_channels(x, last=True) if moves else x).astype(problem.dtype)
    if zero_points is None:
        epilogue = with_bias(None if bias is None else jnp.asarray(bias))
        y = kernel.apply(x, kernel.prepare(w, problem=problem), epilogue, None, problem)
    else:
        codes = Codes(x, None if zero_points[0] is None else zero_points[0].reshape(()))
        y = kernel.apply(codes, kernel.prepare(w, zero_points[1], problem=problem), (), None, problem)
    return move_channels(y, last=False) if moves else y
