"""Convolution and its transpose. Their weights are prepared once, and their kernels wait for an epilogue."""

from typing import cast

import numpy as np
from jax import Array

import jaxops
from jaxops.extend import (
    Codes,
    ConvPlan,
    Depthwise,
    Epilogue,
    Images,
    Size,
    can_fuse,
    check_bias,
    equal,
    padded,
    plan_conv,
    plan_conv_transpose,
    raw,
    resolved,
    suits_planes,
    with_bias,
)
from onnx_bridge._graph.inputs import Tensor, Value, Weight
from onnx_bridge._graph.registry import Attributes, LayoutPlan, op
from onnx_bridge._ops._elementwise import same_type
from onnx_bridge._ops._windows import Ints, check_kernel_shape, window_options
from onnx_bridge._ops.structure import expand
from onnx_bridge._tracing import layouts, pending, trace
from onnx_bridge._tracing.pending import Launch
from onnx_bridge._tracing.values import Operand, Pending

CHANNELS_LAST = layouts.channels_last(always=True)


def images_of(x: Tensor | Pending) -> Images:
    return Images(x.shape, x.held if isinstance(x, Pending) else raw(x).shape, x.dtype)


def layer(
    plan: ConvPlan,
    x: Tensor | Pending,
    prepared: object,
    bias: Epilogue,
    *,
    zero_point: Array | None = None,
    is_integer: bool = False,
) -> Operand:
    """The result of a convolution of the channels-last `x`, which may be a depthwise layer that is still pending."""
    kernel, problem, placement = plan
    is_open = any(isinstance(resolved(size), Size) for size in x.shape[1:-1])
    if placement.delays or (is_open and not pending.has_true_sizes(x)):  # the kernel cannot be told where `x` ends
        filled = placement.input(pending.computed(x), 0 if zero_point is None else zero_point)
        x = padded(filled, (x.shape[0], *filled.shape[1:]))
    data: Array | Depthwise
    before, steps = (x.compute, x.epilogue) if isinstance(x, Pending) else (None, ())
    if isinstance(before, Launch) and can_fuse(before.kernel, before.problem, steps, kernel, problem):
        data = Depthwise(cast(Array, before.x), cast(Array, before.prepared), steps, before.sizes, before.problem)
        sizes = None
    else:
        data, sizes = raw(pending.computed(x)), pending.true_sizes(x)
    compute = Launch(kernel, problem, Codes(data, zero_point) if is_integer else data, prepared, sizes)  # type: ignore[arg-type]
    shape, held = placement.outline(problem.result_shape)
    if held != problem.result_shape:
        return placement.result(compute(bias))
    result = Pending(compute, held, shape, np.dtype(np.int32) if is_integer else problem.dtype, bias)
    return pending.launch(result, is_native=kernel.is_native)


def _float_layer(plan: ConvPlan, x: Tensor | Pending, w: Weight, bias: Tensor | None, kernel_shape: Ints) -> Operand:
    same_type(x, w, bias)
    check_kernel_shape(kernel_shape, w.shape)
    check_bias(bias, plan.problem.out_channels)
    return layer(plan, x, trace.prepare(plan.kernel.prepare, w, problem=plan.problem.of_weights), with_bias(raw(bias)))


def _unless_planes(inputs: list[Value], attributes: Attributes) -> LayoutPlan:
    """A depthwise layer starts no channels-last region where it can do without. The next layer will, if it must."""
    x, w = inputs[:2]
    stride, groups = (attributes.get("strides") or [1])[-1], attributes.get("group", 1)
    is_planar = (
        isinstance(x, Array) and w.ndim == x.ndim > 2 and suits_planes(x.shape, x.dtype, groups, w.shape[0], stride)
    )
    return None if is_planar else CHANNELS_LAST(inputs, attributes)


@op("Conv", takes_pending=True, layout=_unless_planes, heavy=True)
def conv(
    x: Tensor | Pending,
    w: Weight,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    channels_last: bool = False,
) -> Operand:
    options = window_options(auto_pad, pads, strides, dilations)
    if not channels_last and isinstance(x, Array) and x.ndim > 2:
        same_type(x, w, bias)
        check_kernel_shape(kernel_shape, w.shape)
        return jaxops.conv(x, raw(trace.to_device(w)), raw(bias), groups=group, **options)
    plan = plan_conv(images_of(x), w, groups=group, constant=isinstance(w, np.ndarray), **options)
    return _float_layer(plan, x, w, bias, kernel_shape)


@op("ConvTranspose", layout=CHANNELS_LAST, heavy=True)
def conv_transpose(
    x: Tensor,
    w: Weight,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    channels_last: bool = False,
) -> Operand:
    plan = plan_conv_transpose(
        images_of(x),
        w,
        groups=group,
        output_padding=output_padding or 0,
        output_sizes=(output_shape[2:] if len(output_shape) == x.ndim else output_shape) if output_shape else None,
        constant=isinstance(w, np.ndarray),
        **window_options(auto_pad, pads, strides, dilations),
    )
    return _float_layer(plan, x, w, bias, kernel_shape)


@op("jaxops::BroadcastTo", takes_pending=True, layout=layouts.transparent)
def broadcast_to(x: Operand, *, shape: tuple[int, ...]) -> Operand:
    """Broadcast `x` to `shape`.

    Folding a constant into a convolution leaves this node behind, in case the constant was larger than `x`.
    """
    if x.ndim >= len(shape) and all(
        want == 1 or equal(size, want) for size, want in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        return x
    return expand(layouts.settled(pending.computed(x)), np.array(shape))
