"""Operators that store codes in words, and read them back."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from onnx import TensorProto

import jaxops
from onnx_bridge._graph.inputs import PlainWeight, Sizes, Tensor
from onnx_bridge._graph.nodes import Builder
from onnx_bridge._graph.registry import op, rewrite
from onnx_bridge._graph.types import device_dtype, numpy_dtype
from onnx_bridge._ops._gguf import FORMATS, decode_gguf
from onnx_bridge._tracing import trace


@op("Pack", since=29, differentiable=False)
def packed(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = TensorProto.UINT8,
) -> Tensor:
    return jaxops.pack_codes(
        x, bits=bits, radix=radix, group_size=group_size, dtype=numpy_dtype(output_type), axis=axis
    )


@op("Unpack", since=29, differentiable=False)
def unpacked(
    x: Tensor,
    count: Sizes,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    return jaxops.unpack_codes(x, count.item(), bits=bits, radix=radix, group_size=group_size, axis=axis)


@rewrite("DequantizePacked", since=29, differentiable=False)
def dequantize_packed(
    b: Builder, x: str, *, format: str, shape: tuple[int, ...], output_dtype: int = TensorProto.FLOAT
) -> str:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in FORMATS:
        raise NotImplementedError(f"the format {format!r} is unknown")
    if not jnp.issubdtype(dtype := numpy_dtype(output_dtype), jnp.floating) or dtype.itemsize < 2:
        raise ValueError(f"output_dtype must be a float type of at least 16 bits, got {dtype}")
    return b.add("jaxops::DecodeGguf", x, name=name, shape=shape, output_dtype=output_dtype)


@op("jaxops::DecodeGguf", differentiable=False)
def decoded_gguf(x: PlainWeight, *, name: str, shape: tuple[int, ...], output_dtype: int) -> Tensor:
    return trace.prepare(_decoded, x, name=name, shape=shape, dtype=device_dtype(output_dtype))


def _decoded(x: Array, *, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return decode_gguf(x, name, shape).astype(dtype)
