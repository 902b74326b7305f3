"""Operators on codes that are defined as: dequantise, the standard operator, quantise.

Ties are common in these, as when two scales are equal, and the order of the arithmetic decides them. So sums, products
and means follow the order of ONNX Runtime's kernels.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from onnx import TensorProto

from jaxops.extend import equal
from onnx_bridge._graph.inputs import Tensor
from onnx_bridge._graph.nodes import Attribute, Builder
from onnx_bridge._graph.registry import Attributes, find_operator, op, require_inputs, rewrite
from onnx_bridge._ops._elementwise import ELEMENTWISE
from onnx_bridge._ops.microsoft.channels_last import CONV_ATTRIBUTES, only_attributes, spatial

_POOL_ATTRIBUTES = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")


@op("jaxops::ZeroOfType", differentiable=False)
def zero_of_type(x: Tensor) -> Tensor:
    return jnp.zeros((), x.dtype)


@op("jaxops::MultiplyAdd", differentiable=False, **ELEMENTWISE)
def multiply_add(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c`, rounded once where the processor can."""
    return a * b + c


@op("jaxops::ChooseByWindow", differentiable=False)
def choose_by_window(x: Tensor, pooled: Tensor, other: Tensor, *, kernel: tuple[int, ...], first_axis: int) -> Tensor:
    """`pooled` if one window covers the image `x`, and else `other`."""
    return pooled if all(map(equal, x.shape[first_axis:], kernel)) else other


def _float(b: Builder, x: str) -> str:
    return b.add("Cast", x, to=TensorProto.FLOAT) if x else b.constant(np.float32(0))


def _steps(b: Builder, x: str, zero_point: str) -> str:
    return _real(b, x, b.constant(np.float32(1)), zero_point)


def _nearest(b: Builder, y: str, like: str) -> str:
    """The code nearest to `y`, which includes its zero point, so that a tie goes to the even code."""
    return _coded(b, y, b.constant(np.float32(1)), "", like)


def _real(b: Builder, x: str, scale: str, zero_point: str) -> str:
    return b.add("DequantizeLinear", x, scale, zero_point)


def _coded(b: Builder, y: str, scale: str, zero_point: str, like: str) -> str:
    """`y` quantised. Without a zero point, the codes have the type of `like`."""
    return b.add("QuantizeLinear", y, scale, zero_point or b.add("jaxops::ZeroOfType", like))


@rewrite("com.microsoft::QuantizeLinear", differentiable=False)
def quantize_linear(b: Builder, x: str, scale: str, zero_point: str = "", *, axis: int = 1) -> str:
    return b.add("QuantizeLinear", x, scale, zero_point, axis=axis, precision=TensorProto.FLOAT)


@rewrite("com.microsoft::DequantizeLinear")
def dequantize_linear(b: Builder, x: str, scale: str, zero_point: str = "", *, axis: int = 1) -> str:
    return b.add("DequantizeLinear", x, scale, zero_point, axis=axis)


_Coded = tuple[str, str, str]  # codes, their scale and their zero point


def _sum(b: Builder, first: _Coded, second: _Coded, scale: str, zero: str) -> str:
    (x, x_scale, x_zero), (y, y_scale, y_zero) = first, second
    x_ratio, y_ratio = b.add("Div", x_scale, scale), b.add("Div", y_scale, scale)
    shift = b.add("jaxops::MultiplyAdd", x_ratio, _float(b, x_zero), b.add("Mul", y_ratio, _float(b, y_zero)))
    rest = b.add("jaxops::MultiplyAdd", _steps(b, y, ""), y_ratio, b.add("Sub", _float(b, zero), shift))
    return b.add("jaxops::MultiplyAdd", _steps(b, x, ""), x_ratio, rest)


def _product(b: Builder, first: _Coded, second: _Coded, scale: str, zero: str) -> str:
    (x, x_scale, x_zero), (y, y_scale, y_zero) = first, second
    ratio = b.add("Div", b.add("Mul", x_scale, y_scale), scale)
    product = b.add("Mul", _steps(b, x, x_zero), _steps(b, y, y_zero))
    return b.add("Add", b.add("Mul", product, ratio), _float(b, zero))


def _declare_binary(kind: str, combine: Callable[[Builder, _Coded, _Coded, str, str], str]) -> None:
    @rewrite(f"com.microsoft::QLinear{kind}", differentiable=False)
    def binary(
        b: Builder,
        x: str,
        x_scale: str,
        x_zero: str = "",
        y: str = "",
        y_scale: str = "",
        y_zero: str = "",
        scale: str = "",
        zero: str = "",
    ) -> str:
        require_inputs(B=y, B_scale=y_scale, C_scale=scale)
        return _nearest(b, combine(b, (x, x_scale, x_zero), (y, y_scale, y_zero), scale, zero), x)


_declare_binary("Add", _sum)
_declare_binary("Mul", _product)


@rewrite("com.microsoft::QLinearSigmoid", differentiable=False)
def sigmoid(b: Builder, x: str, x_scale: str, x_zero: str = "", scale: str = "", zero: str = "") -> str:
    require_inputs(Y_scale=scale)
    return _coded(b, b.add("Sigmoid", _real(b, x, x_scale, x_zero)), scale, zero, x)


@rewrite("com.microsoft::QLinearLeakyRelu", differentiable=False)
def leaky_relu(
    b: Builder, x: str, x_scale: str, x_zero: str = "", scale: str = "", zero: str = "", *, alpha: float = 0.01
) -> str:
    require_inputs(Y_scale=scale)
    return _coded(b, b.add("LeakyRelu", _real(b, x, x_scale, x_zero), alpha=alpha), scale, zero, x)


@rewrite("com.microsoft::QLinearSoftmax", differentiable=False)
def softmax(
    b: Builder,
    x: str,
    x_scale: str,
    x_zero: str = "",
    scale: str = "",
    zero: str = "",
    *,
    axis: int = -1,
    **rest: int,
) -> str:
    require_inputs(y_scale=scale)
    only_attributes(rest, ["opset"])
    if (operator := find_operator("Softmax", opset := rest.get("opset", 0))) is None:
        raise ValueError("attribute 'opset' is required, and must be positive")
    (y,) = b.emit(operator, [_real(b, x, x_scale, x_zero)], [b.name()], {"axis": axis}, opset)
    return _coded(b, y, scale, zero, x)


@rewrite("com.microsoft::QLinearReduceMean", differentiable=False)
def reduce_mean(
    b: Builder,
    x: str,
    x_scale: str,
    x_zero: str = "",
    scale: str = "",
    zero: str = "",
    *,
    axes: tuple[int, ...],
    keepdims: int,
) -> str:
    require_inputs(reduced_scale=scale)
    y = b.add("ReduceMean", _real(b, x, x_scale, x_zero), b.constant(np.array(axes, np.int64)), keepdims=keepdims)
    return _coded(b, y, scale, zero, x)


def _overhang_as_pads(attributes: Attributes) -> Attributes:
    """Unlike AveragePool, QLinearAveragePool also counts what `ceil_mode` lets a window reach beyond the pads."""
    kernel = attributes["kernel_shape"]
    rank = len(kernel)
    pads, strides = attributes.get("pads") or (0,) * 2 * rank, attributes.get("strides") or (1,) * rank
    ends = (min(pad + stride, size) - 1 for pad, stride, size in zip(pads[rank:], strides, kernel, strict=True))
    return {**attributes, "auto_pad": "NOTSET", "ceil_mode": 0, "pads": (*pads[:rank], *ends)}


@rewrite("com.microsoft::QLinearAveragePool", differentiable=False)
def average_pool(
    b: Builder, x: str, x_scale: str, x_zero: str = "", scale: str = "", zero: str = "", **attributes: Any
) -> str:
    require_inputs(y_scale=scale)
    only_attributes(attributes, [*_POOL_ATTRIBUTES, "channels_last"])
    if "kernel_shape" not in attributes:
        raise ValueError("attribute 'kernel_shape' is required")
    is_same, last = "SAME" in attributes.get("auto_pad", ""), attributes.get("channels_last", 0)
    has_pads = is_same or any(attributes.get("pads") or ())
    if attributes.get("ceil_mode") and attributes.get("count_include_pad") and not is_same:
        attributes = _overhang_as_pads(attributes)
    means = spatial(b, "AveragePool", b.add("Mul", _steps(b, x, x_zero), x_scale), **attributes)
    y = _nearest(b, b.add("Add", b.add("Div", means, scale), _float(b, zero)), x)
    if has_pads:
        return y
    pooled = global_average_pool(b, x, x_scale, x_zero, scale, zero, channels_last=last)
    return b.add("jaxops::ChooseByWindow", x, pooled, y, kernel=attributes["kernel_shape"], first_axis=1 if last else 2)


@rewrite("com.microsoft::QLinearGlobalAveragePool", differentiable=False)
def global_average_pool(b: Builder, x: str, x_scale: str, x_zero: str, scale: str, zero: str, **attributes: int) -> str:
    only_attributes(attributes, ["channels_last"])
    means = spatial(b, "GlobalAveragePool", _steps(b, x, x_zero), **attributes)
    count = _float(b, b.add("Div", b.add("Size", x), b.add("Max", b.add("Size", means), b.constant(np.int64(1)))))
    sums, ratio = b.add("Round", b.add("Mul", means, count)), b.add("Div", x_scale, b.add("Mul", scale, count))
    return _coded(b, b.add("Mul", sums, ratio), b.constant(np.float32(1)), zero, x)


@rewrite("com.microsoft::QLinearConcat", differentiable=False)
def concat(b: Builder, scale: str, zero: str, *triples: str, axis: int) -> str:
    if not triples or len(triples) % 3:
        raise ValueError(f"each tensor comes with a scale and a zero point, but there are {len(triples)} such inputs")
    parts = [_real(b, *triples[at : at + 3]) for at in range(0, len(triples), 3)]
    return b.add("QuantizeLinear", b.add("Concat", *parts, axis=axis), scale, zero)


@rewrite("com.microsoft::QLinearWhere", differentiable=False)
def where(
    b: Builder,
    condition: str,
    x: str,
    x_scale: str,
    x_zero: str,
    y: str,
    y_scale: str,
    y_zero: str,
    scale: str,
    zero: str,
) -> str:
    chosen = b.add("Where", condition, _real(b, x, x_scale, x_zero), _real(b, y, y_scale, y_zero))
    return b.add("QuantizeLinear", chosen, scale, zero)


@rewrite("com.microsoft::QLinearConv", differentiable=False)
def conv(
    b: Builder,
    x: str,
    x_scale: str,
    x_zero: str,
    w: str,
    w_scale: str,
    w_zero: str,
    scale: str,
    zero: str,
    bias: str = "",
    **attributes: Any,
) -> str:
    only_attributes(attributes, [*CONV_ATTRIBUTES, "channels_last"])
    return spatial(b, "QLinearConv", x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias, **attributes)


@rewrite("com.microsoft::NhwcMaxPool", differentiable=False)
def nhwc_max_pool(b: Builder, x: str, *, kernel_shape: tuple[int, ...], **attributes: Attribute) -> str:
    only_attributes(attributes, ["auto_pad", "ceil_mode", "dilations", "pads", "strides"])
    return spatial(b, "MaxPool", x, channels_last=1, kernel_shape=kernel_shape, **attributes)
