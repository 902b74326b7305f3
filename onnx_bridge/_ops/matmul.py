"""Matrix products."""

from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._casting import is_float, widened
from onnx_bridge._ops._elementwise import same_type
from onnx_bridge._registry import op
from onnx_bridge._runtime import layouts, trace
from onnx_bridge._shapes.families import aware
from onnx_bridge._shapes.padded import align, fill, match, padded, raw


@op("MatMul", padding=aware, heavy=True)
def matmul(a: Any, b: Any) -> Any:
    same_type(a, b)
    if not (a.ndim and b.ndim):
        raise ValueError("it cannot multiply scalars")
    inner = max(b.ndim - 2, 0)
    a, b = match((a, a.ndim - 1), (b, inner))
    (a, b), batch = align(a, b, skip=2)
    product = jaxops.matmul(fill(a, 0, [a.ndim - 1]), fill(b, 0, [inner]))
    return padded(product, (*batch, *a.shape[-2:-1], *b.shape[inner + 1 :]))


def _transpose(weight: Any) -> Any:
    return np.ascontiguousarray(weight.T) if isinstance(weight, np.ndarray) else weight.T


def _scaled(x: Any, factor: float) -> Any:
    if factor == 1:
        return widened(x)
    return widened(x) * factor if is_float(x.dtype) or not factor.is_integer() else x * np.array(factor).astype(x.dtype)


@op("Gemm", constant_inputs=["b"], padding=aware, heavy=True)
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Any:
    if (a.ndim, b.ndim) != (2, 2) or (c is not None and c.ndim > 2):
        raise ValueError("A and B must be matrices, and C can have at most two dimensions")
    if transB and isinstance(b, np.ndarray):
        b, transB = trace.prepare(_transpose, b), 0
    b = trace.to_device(b)
    same_type(a, b, c)
    a, b = (layouts.settled(layouts.transposed(x, (1, 0))) if flip else x for x, flip in ((a, transA), (b, transB)))
    product = matmul(a, b)
    if c is None or beta == 0:
        return padded(_scaled(raw(product), alpha).astype(a.dtype), product.shape)
    (product, c), sizes = align(product, c)
    if jnp.broadcast_shapes(raw(product).shape, raw(c).shape) != raw(product).shape:
        raise ValueError(f"C of shape {list(c.shape)} does not broadcast to the product's {list(product.shape)}")
    return padded((_scaled(raw(product), alpha) + _scaled(raw(c), beta)).astype(a.dtype), sizes)
