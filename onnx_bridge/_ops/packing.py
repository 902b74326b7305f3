"""Operators that store codes in words, and read them back."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from onnx import TensorProto

from jaxops.extend import (
    GGUF_FORMATS,
    Packing,
    decode_gguf,
    equal,
    normalize_axis,
    pack,
    resolved,
    unpack,
)
from onnx_bridge._graph.inputs import PlainWeight, Sizes, Tensor
from onnx_bridge._graph.nodes import Builder
from onnx_bridge._graph.registry import op, rewrite
from onnx_bridge._graph.types import device_dtype, numpy_dtype
from onnx_bridge._tracing import trace


def _packing(bits: int | None, radix: int | None, group_size: int | None) -> Packing:
    if bits is None and radix is not None and group_size is not None:
        return Packing(radix, group_size)
    if bits is None or radix is not None or group_size is not None:
        raise ValueError("it needs either bits, or both radix and group_size")
    if not 1 <= bits <= 8:
        raise ValueError(f"bits must be from 1 to 8, got {bits}")
    return Packing(2**bits)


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
    form, dtype, axis = _packing(bits, radix, group_size), numpy_dtype(output_type), normalize_axis(axis, x.ndim)
    if x.dtype != np.uint8 or dtype not in (np.uint8, np.uint32):
        raise ValueError(f"it packs uint8 into uint8 or uint32, got {x.dtype} and {dtype}")
    return pack(x, form, dtype=dtype, axis=axis)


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
    form, axis, word_bits = _packing(bits, radix, group_size), normalize_axis(axis, x.ndim), 8 * x.dtype.itemsize
    if x.dtype not in (np.uint8, np.uint32):
        raise ValueError(f"words must be uint8 or uint32, got {x.dtype}")
    size = resolved(count.item())
    if not equal(words := form.words(size, word_bits), x.shape[axis]):
        raise ValueError(f"{size} codes take {words} words, but axis {axis} has {x.shape[axis]}")
    return unpack(x, form, size, axis=axis)


@rewrite("DequantizePacked", since=29, differentiable=False)
def dequantize_packed(
    b: Builder, x: str, *, format: str, shape: tuple[int, ...], output_dtype: int = TensorProto.FLOAT
) -> str:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in GGUF_FORMATS:
        raise NotImplementedError(f"the format {format!r} is unknown")
    if not jnp.issubdtype(dtype := numpy_dtype(output_dtype), jnp.floating) or dtype.itemsize < 2:
        raise ValueError(f"output_dtype must be a float type of at least 16 bits, got {dtype}")
    return b.add("jaxops::DecodeGguf", x, name=name, shape=shape, output_dtype=output_dtype)


@op("jaxops::DecodeGguf", differentiable=False)
def decoded_gguf(x: PlainWeight, *, name: str, shape: tuple[int, ...], output_dtype: int) -> Tensor:
    return trace.prepare(_decoded, x, name=name, shape=shape, dtype=device_dtype(output_dtype))


def _decoded(x: Array, *, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return decode_gguf(x, name, shape).astype(dtype)
