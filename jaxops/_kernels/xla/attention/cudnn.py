"""Attention by cuDNN, through JAX's interface to it. Derivatives, `vmap` and exports use XLA's kernels instead."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.jit import operator
from jaxops._core.settings import current_platform
from jaxops._primitives.attention import DeadRows
from jaxops._primitives.scores import masked

_CUDNN_FLOOR = -(2.0**15)  # a bias that masks, yet stays finite in float16


def _has_cudnn() -> bool:
    """JAX asks the installed cuDNN for its version while tracing, so an export for another machine cannot use it."""
    if current_platform() != "gpu" or jax.default_backend() != "gpu":
        return False
    device = jax.local_devices()[0]
    return "NVIDIA" in device.device_kind and float(getattr(device, "compute_capability", 0)) >= 8


def suits(shapes: list[tuple[int, ...]], dtype: jnp.dtype) -> bool:
    q, k, v = shapes
    return (
        dtype in (jnp.float16, jnp.bfloat16)
        and all(isinstance(size, int) and size > 0 for size in (*q, *k, *v))
        and len(q) == len(k) == 4
        and (q[0], k) == (k[0], v)
        and q[-1] % 8 == 0
        and q[-1] <= 128
        and _has_cudnn()
    )


@operator("scale", "causal")
def apply(query: Array, key: Array, value: Array, bias: Array | None, *, scale: float, causal: bool) -> Array:
    query, key, value = (jnp.swapaxes(each, 1, 2) for each in (query, key, value))
    result = jax.nn.dot_product_attention(
        query, key, value, bias, scale=scale, is_causal=causal, implementation="cudnn"
    )
    return jnp.swapaxes(result, 1, 2)


def apply_masked(
    query: Array, key: Array, value: Array, mask: Array | None, bias: Array | None, scale: float, dead_rows: DeadRows
) -> Array:
    """cuDNN needs a finite bias, and averages a fully masked row, so those rows are found here."""
    bias = masked(jnp.zeros((1, 1, query.shape[-2], key.shape[-2]), jnp.float32), mask, bias)
    if mask is not None:  # a bias would not hide a NaN in a key that every query has masked
        is_seen = jnp.any(lax.broadcast_to_rank(mask, 4), (1, 2))
        key = jnp.where(is_seen[:, None, :, None], key, 0)
    top = lax.stop_gradient(jnp.max(bias, -1, keepdims=True))
    dead = top == -jnp.inf
    bias = jnp.maximum(bias - jnp.where(dead, 0, top), _CUDNN_FLOOR).astype(query.dtype)
    result = apply(query, key, value, bias, scale=scale, causal=False)
    return jnp.where(dead, jnp.nan if dead_rows == "nan" else 0, result)
