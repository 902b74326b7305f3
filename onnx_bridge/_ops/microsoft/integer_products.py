"""Layers around an exact product of 8-bit codes."""

from jax import Array, lax

import jaxops
from onnx_bridge._graph.inputs import Frozen
from onnx_bridge._graph.nodes import Builder
from onnx_bridge._graph.registry import op, rewrite
from onnx_bridge._ops._elementwise import ELEMENTWISE


@op("jaxops::Rescale", differentiable=False, **ELEMENTWISE)
def rescale(
    sums: Array,
    a_scale: Frozen[Array],
    b_scale: Frozen[Array],
    y_scale: Frozen[Array | None] = None,
    y_zero_point: Array | None = None,
    *,
    alpha: float = 1.0,
) -> Array:
    return jaxops.rescale(sums, a_scale, b_scale, y_scale, y_zero_point, alpha=alpha)


@op("jaxops::ScaleSums", differentiable=False, **ELEMENTWISE)
def scale_sums(sums: Array, scale: Frozen[Array]) -> Array:
    """For scales whose product is known at load. It is quicker to trace than `rescale`."""
    return lax.mul(sums.astype(scale.dtype), lax.broadcast_to_rank(scale, sums.ndim))


@rewrite("com.microsoft::MatMulIntegerToFloat", differentiable=False)
def matmul_integer_to_float(
    b: Builder, x: str, w: str, x_scale: str, w_scale: str, x_zero: str = "", w_zero: str = "", bias: str = ""
) -> str:
    y = b.add("jaxops::Rescale", b.add("MatMulInteger", x, w, x_zero, w_zero), x_scale, w_scale)
    return b.add("Add", y, bias) if bias else y


@rewrite("com.microsoft::DynamicQuantizeMatMul", differentiable=False)
def dynamic_quantize_matmul(b: Builder, x: str, w: str, w_scale: str, w_zero: str = "", bias: str = "") -> str:
    codes, scale, zero = b.add_many("DynamicQuantizeLinear", [x], 3)
    return matmul_integer_to_float(b, codes, w, scale, w_scale, zero, w_zero, bias)


@rewrite("com.microsoft::QGemm", differentiable=False)
def gemm(
    b: Builder,
    x: str,
    x_scale: str,
    x_zero: str,
    w: str,
    w_scale: str,
    w_zero: str = "",
    bias: str = "",
    y_scale: str = "",
    y_zero: str = "",
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> str:
    if y_zero and not y_scale:
        raise ValueError("y_zero_point needs y_scale")
    x, w = (b.add("Transpose", each, perm=(1, 0)) if flip else each for each, flip in ((x, transA), (w, transB)))
    sums = b.add("MatMulInteger", x, w, x_zero, w_zero)
    sums = b.add("Add", sums, bias) if bias else sums
    return b.add("jaxops::Rescale", sums, x_scale, w_scale, y_scale, y_zero, alpha=alpha)
