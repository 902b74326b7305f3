"""Matrix products and convolutions of 8-bit codes."""

import math
from typing import TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops import Padded
from jaxops.extend import (
    QUANTIZED_MATMUL,
    Epilogue,
    Matrices,
    Plain,
    Step,
    exact_divide,
    is_padded,
    padded,
    per_line,
    plan_quantized_conv,
    raw,
    require_static,
    rescale,
    spread,
    static_shape,
    static_size,
    with_bias,
)
from onnx_bridge._graph.inputs import Frozen, Tensor, Weight
from onnx_bridge._graph.registry import op
from onnx_bridge._ops import _steps
from onnx_bridge._ops._windows import Ints, WindowOptions, check_kernel_shape, window_options
from onnx_bridge._ops.conv import CHANNELS_LAST, images_of, layer
from onnx_bridge._tracing import pending, trace
from onnx_bridge._tracing.pending import Launch
from onnx_bridge._tracing.values import Operand, Pending

Stored = TypeVar("Stored", bound=Plain)


def _integer_sums(matrices: Matrices, a_zero_point: Tensor | None, b_zero_point: Weight | None) -> Launch:
    problem = matrices.problem(a_zero_point, b_zero_point)
    kernel = QUANTIZED_MATMUL.choose(problem)
    prepared = trace.prepare(kernel.prepare, raw(matrices.b), b_zero_point, problem=problem.of_weights)
    return Launch(kernel, problem, matrices.rows(a_zero_point), prepared, pending.true_sizes(matrices.a))


@op("MatMulInteger", since=10, heavy=True, differentiable=False)
def matmul_integer(
    a: Tensor, b: Weight, a_zero_point: Tensor | None = None, b_zero_point: Weight | None = None
) -> Operand:
    matrices = Matrices.of(a, b, [a_zero_point], [b_zero_point])
    sums = _integer_sums(matrices, a_zero_point, b_zero_point)
    if sums.kernel.is_native and not matrices.units and not is_padded(b):
        return pending.launch(Pending(sums, (*sums.problem.rows, sums.problem.n), matrices.sizes, np.dtype(np.int32)))
    return matrices.result(sums(()))


@op("QLinearMatMul", since=10, heavy=True, differentiable=False)
def qlinear_matmul(
    a: Tensor,
    a_scale: Frozen[Tensor],
    a_zero_point: Tensor,
    b: Weight,
    b_scale: Frozen[Tensor],
    b_zero_point: Weight,
    y_scale: Frozen[Tensor],
    y_zero_point: Weight,
) -> Tensor:
    is_integer = all(jnp.issubdtype(x.dtype, jnp.integer) for x in (a, b))
    matrices = Matrices.of(a, b if is_integer else trace.to_device(b), [a_scale, a_zero_point], [b_scale, b_zero_point])
    scales = (
        jnp.asarray(per_line(raw(a_scale), raw(matrices.a).shape, -2, "a_scale")),
        jnp.asarray(per_line(raw(b_scale), raw(matrices.b).shape, -1, "b_scale")),
        _single(y_scale, "y_scale"),
    )
    zero_point = _single(y_zero_point, "y_zero_point")
    if is_integer:
        launch = _integer_sums(matrices, a_zero_point, b_zero_point)
        if not scales[0].ndim and b_scale.ndim <= 1 and (steps := _requantizing(*scales, zero_point)):
            return matrices.result(launch(steps))
    sums = launch(()) if is_integer else matrices.float_sums(a_zero_point, b_zero_point)
    return matrices.result(rescale(sums, *scales, trace.to_device(zero_point)))


def _requantizing(x_scale: Plain, w_scale: Plain, y_scale: Plain, zero_point: Plain) -> Epilogue | None:
    """`rescale` as an epilogue, where the result's zero point is a constant of 8 bits."""
    if not isinstance(zero_point, np.ndarray) or zero_point.dtype not in (np.int8, np.uint8):
        return None
    x_scale, w_scale, y_scale = (each.astype(np.float32) for each in (x_scale, w_scale, y_scale))
    factor = exact_divide(x_scale * (w_scale.ravel() if w_scale.ndim else w_scale), y_scale)
    return Step("multiply", operand=factor), _steps.quantized(zero_point.item(), zero_point.dtype)


def _single(parameter: Stored | Padded, name: str) -> Stored | Array:
    if math.prod(static_shape(parameter)) != 1:
        raise ValueError(f"{name} must be one number, got shape {parameter.shape}")
    return cast(Stored, raw(parameter).reshape(()))


def _convolved(
    x: Tensor | Pending,
    w: Weight,
    x_zero_point: Tensor | None,
    w_zero_point: Weight | None,
    group: int,
    kernel_shape: Ints,
    window: WindowOptions,
) -> Operand:
    zero, constant = None if x_zero_point is None else _single(x_zero_point, "x_zero_point"), isinstance(w, np.ndarray)
    plan = plan_quantized_conv(images_of(x), w, zero, w_zero_point, groups=group, constant=constant, **window)
    check_kernel_shape(kernel_shape, w.shape)
    prepared = trace.prepare(plan.kernel.prepare, w, w_zero_point, problem=plan.problem.of_weights)
    return layer(plan, x, prepared, (), zero_point=zero, is_integer=True)


@op("ConvInteger", since=10, takes_pending=True, layout=CHANNELS_LAST, heavy=True, differentiable=False)
def conv_integer(
    x: Tensor | Pending,
    w: Weight,
    x_zero_point: Tensor | None = None,
    w_zero_point: Weight | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    channels_last: bool = False,
) -> Operand:
    window = window_options(auto_pad, pads, strides, dilations)
    return _convolved(x, w, x_zero_point, w_zero_point, group, kernel_shape, window)


@op("QLinearConv", since=10, takes_pending=True, layout=CHANNELS_LAST, heavy=True, differentiable=False)
def qlinear_conv(
    x: Tensor | Pending,
    x_scale: Frozen[Tensor],
    x_zero_point: Tensor,
    w: Weight,
    w_scale: Frozen[Tensor],
    w_zero_point: Weight,
    y_scale: Frozen[Tensor],
    y_zero_point: Weight,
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
    window = window_options(auto_pad, pads, strides, dilations)
    sums = _convolved(x, w, x_zero_point, w_zero_point, group, kernel_shape, window)

    def per_channel(parameter: Tensor, name: str) -> Array:
        require_static(parameter)
        return spread(raw(parameter), (static_size(w, 0),), 0, None, name)

    scales = (_single(x_scale, "x_scale"), per_channel(w_scale, "w_scale"), _single(y_scale, "y_scale"))
    zero_point, offsets = _single(y_zero_point, "y_zero_point"), None if bias is None else per_channel(bias, "the bias")
    if isinstance(sums, Pending) and (steps := _requantizing(*scales, zero_point)):
        return sums.then((*with_bias(offsets), *steps))
    totals = raw(pending.computed(sums))
    return padded(
        rescale(totals if offsets is None else totals + offsets, *scales, trace.to_device(zero_point)), sums.shape
    )
