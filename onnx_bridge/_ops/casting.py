"""Conversions between numeric types, by value and by bits."""

import numpy as np
import onnx
from jax import Array

import jaxops
from onnx_bridge._graph.inputs import Tensor, Value
from onnx_bridge._graph.registry import op
from onnx_bridge._graph.traits import Trait
from onnx_bridge._graph.types import FLOAT6, Float6Array, numpy_dtype
from onnx_bridge._ops._elementwise import ELEMENTWISE
from onnx_bridge._ops._float6 import decode_float6, encode_float6
from onnx_bridge._tracing.evaluator import device_value


def _converted(x: Tensor | Float6Array, dtype: np.dtype, saturate: int, round_mode: str) -> Tensor | Float6Array:
    """`x`, which may be padded, in another type."""
    if dtype.kind == "O":
        raise ValueError("strings cannot be made on the device")
    if isinstance(x, Float6Array):
        x = decode_float6(x.codes, x.dtype)
    if dtype in FLOAT6:
        return Float6Array(encode_float6(x, dtype), dtype)
    return jaxops.cast(x, dtype, saturate=bool(saturate), round_mode=round_mode)


@op("Cast", since=6, traits=Trait.CASTS)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor | Float6Array:
    return _converted(x, numpy_dtype(to), saturate, round_mode)


# As a container it gets its second input as that is, so a large constant is not uploaded for its type's sake.
@op("CastLike", since=15, traits=Trait.CASTS, container=True)
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Tensor | Float6Array:
    return _converted(device_value(x), like.dtype, saturate, round_mode)


@op("BitCast", since=26, differentiable=False, **ELEMENTWISE)
def bit_cast(x: Array, *, to: int) -> Array:
    dtype = numpy_dtype(to)
    if to == onnx.TensorProto.STRING or dtype in FLOAT6 or x.dtype in FLOAT6:
        raise ValueError(f"it cannot reinterpret {x.dtype} as {onnx.TensorProto.DataType.Name(to).lower()}")
    return jaxops.bitcast(x, dtype)
