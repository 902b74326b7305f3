"""Operators that convert between real numbers and codes."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from jaxops.extend import activation, same_shape
from onnx_bridge._graph.inputs import Frozen, Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._graph.types import FLOAT6, Float6Array, device_dtype, numpy_dtype
from onnx_bridge._ops._elementwise import ELEMENTWISE
from onnx_bridge._ops._float6 import decode_float6, encode_float6


def _numbers(x: Tensor | Float6Array) -> Tensor:
    return decode_float6(x.codes, x.dtype) if isinstance(x, Float6Array) else x


@op("QuantizeLinear", since=10, differentiable=False)
def quantize_linear(
    x: Tensor,
    scale: Frozen[Tensor],
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    opset: int,
) -> Tensor | Float6Array:
    dtype = (
        numpy_dtype(output_dtype) if output_dtype else np.dtype(np.uint8) if zero_point is None else zero_point.dtype
    )
    if zero_point is not None and zero_point.dtype != dtype:
        raise ValueError(f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
    division = device_dtype(precision) if precision else scale.dtype
    # Before opset 23 the standard names no precision, and ONNX Runtime's is float32. No scale of int32 or
    # float8_e8m0fnu could hold the quotient.
    if opset < 23 or not jnp.issubdtype(division, jnp.floating) or division.itemsize < 2:
        division = np.dtype(np.float32)
    codes = jaxops.quantize(
        *(None if each is None else _numbers(each) for each in (x, scale, zero_point)),
        dtype=jnp.promote_types(division, np.float32) if dtype in FLOAT6 else dtype,
        axis=axis,
        block_size=block_size or None,
        saturate=bool(saturate),
        precision=division,
    )
    if dtype not in FLOAT6:
        return codes
    return Float6Array(encode_float6(codes, dtype), dtype)


@op("DequantizeLinear", since=10)
def dequantize_linear(
    x: Tensor,
    scale: Frozen[Tensor],
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    operands = (None if each is None else _numbers(each) for each in (x, scale, zero_point))
    dtype = device_dtype(output_dtype) if output_dtype else None
    return jaxops.dequantize(*operands, dtype=dtype, axis=axis, block_size=block_size or None)


@op("jaxops::AddCodes", **ELEMENTWISE)
def add_codes(x: Array, codes: Array, scale: Frozen[Array], zero_point: Array) -> Array:
    """`x` plus the numbers that `codes` stand for. A kernel reads the codes, so that those numbers are never stored."""
    return x + jaxops.dequantize(codes, scale, zero_point)


@op("jaxops::LookUpCodes", padding=same_shape, differentiable=False)
def look_up_codes(codes: Array, table: Array) -> Array:
    """The entry of `table` for the byte of each code."""
    return activation(codes, "look_up", operand=table)


@op("DynamicQuantizeLinear", since=11, differentiable=False)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Array, Array]:
    # A gradient would reach the two extreme elements alone, and can be 0 / 0.
    return jaxops.dynamic_quantize(same_shape(lax.stop_gradient, x))
