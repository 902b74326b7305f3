"""Matrix products."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.extend import (
    MATMUL,
    Dense,
    Epilogue,
    elementwise,
    equal,
    fill,
    half_type,
    is_float,
    is_padded,
    mapped,
    raw,
    static_shape,
    uses_own_kernels,
    widened,
    with_axis,
    with_bias,
)
from onnx_bridge._graph.inputs import PlainWeight, Tensor, Weight
from onnx_bridge._graph.registry import op
from onnx_bridge._ops._elementwise import require_float, require_integer, same_type
from onnx_bridge._tracing import layouts, pending, trace
from onnx_bridge._tracing.pending import Launch
from onnx_bridge._tracing.values import Operand, Pending


def _is_a_weight(a: Tensor, b: Weight) -> bool:
    return b.ndim == 2 and a.ndim > 0 and is_float(b.dtype) and not is_padded(b)


@op("MatMul", heavy=True)
def matmul(a: Tensor, b: Weight) -> Operand:
    same_type(a, b)
    if _is_a_weight(a, b):
        return dense(a, b)
    return jaxops.matmul(a, trace.to_device(b))


def dense(a: Tensor, weight: Weight, epilogue: Epilogue = (), *, transposed: bool = False) -> Operand:
    """`a` times a matrix, or times its transpose. A constant one is laid out once. The result may be pending."""
    depth, columns = static_shape(weight)[:: -1 if transposed else 1]
    if not equal(a.shape[-1], depth):
        raise ValueError(f"the left operand has {a.shape[-1]} columns, but the right has {depth} rows")
    a, constant = with_axis(a, -1, depth, depth), isinstance(weight, np.ndarray)
    data = raw(a) if a.ndim > 1 else raw(a)[None]
    half = trace.prepare(half_type, weight) if constant and uses_own_kernels() else None
    problem = Dense(data.shape[:-1], depth, columns, a.dtype, transposed=transposed, constant=constant, half=half)
    kernel = MATMUL.choose(problem)
    prepared = trace.prepare(kernel.prepare, weight, problem=problem.of_weights)
    compute = Launch(kernel, problem, data, prepared, pending.true_sizes(a))
    if a.ndim == 1:
        return compute(epilogue)[0]
    result = Pending(compute, (*problem.rows, columns), (*a.shape[:-1], columns), a.dtype, epilogue)
    return pending.launch(result, is_native=kernel.is_native)


@op("jaxops::MatrixOperand", layout=layouts.transparent)
def matrix_operand(x: Operand, *, transpose: int = 0, rows_first: int = 0) -> Operand:
    """`x` as a product takes it. `rows_first` moves the first axis behind the batch; then the last two may swap."""
    order = list(range(x.ndim))
    if rows_first and x.ndim > 2:
        order.insert(-1, order.pop(0))
    if transpose:
        order[-2:] = reversed(order[-2:])
    return layouts.transposed(x, order)


def _transpose(weight: Array) -> Array:
    return weight.swapaxes(-1, -2)


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """For a product that is still to be scaled: in half precision it may overflow where the result does not."""
    return pending.computed(matmul(*(mapped(widened, x) for x in (a, b))))


def _scaled(x: Array, factor: float) -> Array:
    if factor == 1:
        return widened(x)
    return widened(x) * factor if is_float(x.dtype) or not factor.is_integer() else x * np.array(factor).astype(x.dtype)


@op("Gemm", heavy=True)
def gemm(
    a: Tensor,
    b: Weight,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Operand:
    if b.ndim != 2:
        raise ValueError(f"B must be a matrix, got shape {list(b.shape)}")
    same_type(a, b, c)
    a = layouts.settled(matrix_operand(a, transpose=transA))
    if _is_a_weight(a, b):
        columns = b.shape[0 if transB else 1]
        if alpha == 1 and (c is None or (beta == 1 and not is_padded(c) and c.shape in ((columns,), (1, columns)))):
            return dense(a, b, with_bias(None if c is None else raw(c).reshape(-1)), transposed=bool(transB))
        product = pending.computed(dense(mapped(widened, a), b, transposed=bool(transB)))
    else:
        b = layouts.settled(matrix_operand(trace.to_device(b), transpose=transB))
        product = pending.computed(matmul(a, b)) if alpha == 1 else _wide_product(a, b)
    if c is None or beta == 0:
        return mapped(lambda y: _scaled(y, alpha).astype(a.dtype), product)

    def finished(y: Array, addend: Array) -> Array:
        if jnp.broadcast_shapes(y.shape, addend.shape) != y.shape:
            raise ValueError(f"C of shape {list(c.shape)} does not broadcast to the product's {list(product.shape)}")
        return (_scaled(y, alpha) + _scaled(addend, beta)).astype(a.dtype)

    return elementwise(finished, product, c)


@op("GroupedMatMul", since=29, heavy=True)
def grouped(x: Tensor, weights: PlainWeight, groups: Tensor, bias: Tensor | None = None, *, transB: int = 0) -> Tensor:
    same_type(x, weights, bias)
    require_float(x)
    require_integer(groups)
    experts = trace.prepare(_transpose, weights) if transB and weights.ndim > 1 else trace.to_device(weights)
    result = jaxops.grouped_matmul(x, experts, groups, bias)
    chosen, count = fill(groups, 0), len(weights)
    trace.require((chosen >= 0) & (chosen < count), chosen, "group {value} is not among the {limit} groups", count)
    return result


@op("jaxops::ScaledMatMul", heavy=True)
def scaled_matmul(a: Tensor, b: Tensor, *, alpha: float) -> Tensor:
    same_type(a, b)
    return mapped(lambda y: _scaled(y, alpha).astype(a.dtype), _wide_product(a, b))
