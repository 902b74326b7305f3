"""The float6 types, as one code in each byte."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

import jaxops
from jaxops.extend import operator
from onnx_bridge._graph.inputs import Tensor


@operator("dtype")
def encode_float6(x: Tensor, dtype: DTypeLike) -> Array:
    """The uint8 codes of `x` in a float6 type, which XLA cannot hold. Values beyond its range saturate."""
    info = ml_dtypes.finfo(dtype)
    x = jaxops.round_to(x, dtype)
    magnitude = jnp.abs(x)
    normal = (lax.bitcast_convert_type(magnitude, jnp.int32) >> (23 - info.nmant)) - ((126 + info.minexp) << info.nmant)
    subnormal = (magnitude * 2.0 ** (info.nmant - info.minexp)).astype(jnp.int32)
    code = jnp.where(magnitude < 2.0**info.minexp, subnormal, normal)
    return jnp.where(jnp.signbit(x), code | 32, code).astype(jnp.uint8)


@operator("dtype")
def decode_float6(codes: ArrayLike, dtype: DTypeLike) -> Array:
    """The float32 values of a float6 type's uint8 codes."""
    values = np.arange(64, dtype=np.uint8).view(dtype).astype(np.float32)  # type: ignore[arg-type]
    return jnp.asarray(values)[jnp.asarray(codes) & 63]
