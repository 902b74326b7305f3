"""Matrix products."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.extend import elementwise, same_shape, widened
from onnx_bridge._graph.inputs import Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._graph.types import is_float
from onnx_bridge._ops._elementwise import require_float, require_integer, same_type
from onnx_bridge._ops._indices import check_range


@op("MatMul", heavy=True)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    same_type(a, b)
    return jaxops.matmul(a, b)


@op("jaxops::MatrixOperand")
def matrix_operand(x: Tensor, *, transpose: int = 0, rows_first: int = 0) -> Tensor:
    """`x` as a product takes it. `rows_first` moves the first axis behind the batch; then the last two may swap."""
    order = list(range(x.ndim))
    if rows_first and x.ndim > 2:
        order.insert(-1, order.pop(0))
    if transpose:
        order[-2:] = reversed(order[-2:])
    return jaxops.transpose(x, order)


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """For a product that is still to be scaled: in half precision it may overflow where the result does not."""
    return matmul(*(same_shape(widened, x) for x in (a, b)))


def _scaled(x: Array, factor: float) -> Array:
    if factor == 1:
        return widened(x)
    return widened(x) * factor if is_float(x.dtype) or not factor.is_integer() else x * np.array(factor).astype(x.dtype)


@op("Gemm", heavy=True)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise ValueError(f"B must be a matrix, got shape {list(b.shape)}")
    same_type(a, b, c)
    a, b = matrix_operand(a, transpose=transA), matrix_operand(b, transpose=transB)
    is_bias = isinstance(b, Array) and isinstance(c, Array) and c.shape in (b.shape[1:], (1, b.shape[1]))
    if alpha == 1 and (c is None or (is_bias and beta == 1)):
        return jaxops.matmul(a, b, bias=None if c is None else jaxops.reshape(c, -1))
    product = _wide_product(a, b)
    if c is None or beta == 0:
        return same_shape(lambda y: _scaled(y, alpha).astype(a.dtype), product)

    def finished(y: Array, addend: Array) -> Array:
        if jnp.broadcast_shapes(y.shape, addend.shape) != y.shape:
            raise ValueError(f"C of shape {list(c.shape)} does not broadcast to the product's {list(product.shape)}")
        return (_scaled(y, alpha) + _scaled(addend, beta)).astype(a.dtype)

    return elementwise(finished, product, c)


@op("GroupedMatMul", since=29, heavy=True)
def grouped(x: Tensor, weights: Array, groups: Tensor, bias: Tensor | None = None, *, transB: int = 0) -> Tensor:
    same_type(x, weights, bias)
    require_float(x)
    require_integer(groups)
    experts = weights.mT if transB and weights.ndim > 1 else weights
    result = jaxops.grouped_matmul(x, experts, groups, bias)
    check_range(groups, len(weights), "group {value} is not among the {limit} groups")
    return result


@op("jaxops::ScaledMatMul", heavy=True)
def scaled_matmul(a: Tensor, b: Tensor, *, alpha: float) -> Tensor:
    same_type(a, b)
    return same_shape(lambda y: _scaled(y, alpha).astype(a.dtype), _wide_product(a, b))
