"""Matrix products and convolutions of 8-bit codes."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.extend import Shape, elementwise, equal
from onnx_bridge._graph.inputs import Frozen, Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._ops._windows import Ints, check_kernel_shape, window_options


@op("MatMulInteger", since=10, heavy=True, differentiable=False)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return jaxops.quantized_matmul(a, b, a_zero_point, b_zero_point)


@op("QLinearMatMul", since=10, heavy=True, differentiable=False)
def qlinear_matmul(
    a: Tensor,
    a_scale: Frozen[Tensor],
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Frozen[Tensor],
    b_zero_point: Tensor,
    y_scale: Frozen[Array],
    y_zero_point: Array,
) -> Tensor:
    a_scale, b_scale = _per_line(a_scale, a, -2, "a_scale"), _per_line(b_scale, b, -1, "b_scale")
    if all(jnp.issubdtype(x.dtype, jnp.integer) for x in (a, b)):
        sums = jaxops.quantized_matmul(a, b, a_zero_point, b_zero_point)
    else:
        zero_points = _per_line(a_zero_point, a, -2, "a_zero_point"), _per_line(b_zero_point, b, -1, "b_zero_point")
        sums = jaxops.matmul(*(elementwise(_centred, *each) for each in zip((a, b), zero_points, strict=True)))
    # With a vector on one side, the product lacks the axis along which the other side's scales do not vary.
    if b.ndim == 1 and a_scale.ndim:
        a_scale = jaxops.reshape(a_scale, a_scale.shape[:-1])
    if a.ndim == 1 and b_scale.ndim:
        b_scale = jaxops.reshape(b_scale, (*b_scale.shape[:-2], b_scale.shape[-1]))
    return jaxops.rescale(sums, a_scale, b_scale, _single(y_scale, "y_scale"), _single(y_zero_point, "y_zero_point"))


def _centred(codes: Array, zero_point: Array) -> Array:
    return codes.astype(np.float32) - zero_point.astype(np.float32)


def _single(parameter: Array, name: str) -> Array:
    """A scale or zero point that must serve the whole tensor, as a scalar."""
    if parameter.size != 1:
        raise ValueError(f"{name} must be one number, got shape {parameter.shape}")
    return parameter.squeeze()


def _per_line(parameter: Tensor, codes: Tensor, axis: int, name: str) -> Tensor:
    """One number, or one for each row (`axis` -2) or column (-1) of `codes`, shaped to broadcast."""
    if not Shape(given := parameter.shape).without_leading_ones():
        return jaxops.reshape(parameter, ())
    parameter = jaxops.expand_dims(parameter, -3 - axis) if parameter.ndim == 1 else parameter
    sizes = zip(parameter.shape[::-1], codes.shape[::-1], strict=False)
    fits = parameter.ndim <= codes.ndim and all(equal(size, 1) or equal(size, full) for size, full in sizes)
    if not (fits and equal(parameter.shape[-3 - axis], 1)):
        line = "row" if axis == -2 else "column"
        raise ValueError(f"{name} must be one number, or one for each {line} of {codes.shape}, got shape {given}")
    return parameter


def _per_channel(parameter: Array, sums: Tensor, name: str) -> Array:
    if parameter.size != 1 and parameter.shape != sums.shape[1:2]:
        raise ValueError(f"{name} must be one number, or {sums.shape[1]}, got shape {parameter.shape}")
    return parameter.reshape(1, -1, *[1] * (sums.ndim - 2))


@op("ConvInteger", since=10, heavy=True, differentiable=False)
def conv_integer(
    x: Tensor,
    w: Array,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    check_kernel_shape(kernel_shape, w.shape)
    window = window_options(auto_pad, pads, strides, dilations)
    return jaxops.quantized_conv(x, w, x_zero_point, w_zero_point, groups=group, **window)


@op("QLinearConv", since=10, heavy=True, differentiable=False)
def qlinear_conv(
    x: Tensor,
    x_scale: Frozen[Array],
    x_zero_point: Array,
    w: Array,
    w_scale: Frozen[Array],
    w_zero_point: Array,
    y_scale: Frozen[Array],
    y_zero_point: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    check_kernel_shape(kernel_shape, w.shape)
    window = window_options(auto_pad, pads, strides, dilations)
    sums = jaxops.quantized_conv(x, w, x_zero_point, w_zero_point, groups=group, **window)
    if bias is not None:  # in floats, as a kernel adds it
        sums = elementwise(
            lambda y, c: y.astype(np.float32) + c.astype(np.float32), sums, _per_channel(bias, sums, "the bias")
        )
    scales = _single(x_scale, "x_scale"), _per_channel(w_scale, sums, "w_scale"), _single(y_scale, "y_scale")
    return jaxops.rescale(sums, *scales, _single(y_zero_point, "y_zero_point"))
