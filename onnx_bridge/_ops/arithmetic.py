"""Arithmetic between tensors that broadcast together."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.extend import Constant, exact_divide, rounded, widened
from onnx_bridge._graph.inputs import Frozen, PlainWeight
from onnx_bridge._graph.registry import op
from onnx_bridge._graph.types import is_float
from onnx_bridge._ops._elementwise import ELEMENTWISE, same_type
from onnx_bridge._ops._powers import power
from onnx_bridge._tracing import trace


def _rounded_if_mergeable(total: Array) -> Array:
    """XLA reorders a sum only to join its constants. A session's weights are arguments, so a bias needs no guard."""
    state = trace.current()
    constants = [x for x in state.inputs if isinstance(x, np.ndarray)]
    return rounded(total) if any(x.size <= Constant.FEW or not state.in_session for x in constants) else total


def _of_one_rank(*inputs: Array) -> list[Array]:
    """For the functions of `lax`. Those of `jax.numpy` are jitted, and so are traced for each new pair of shapes."""
    rank = max(x.ndim for x in inputs)
    return [lax.broadcast_to_rank(x, rank) if x.ndim else x for x in inputs]


def _add(a: Array, b: Array) -> Array:
    return _rounded_if_mergeable(a | b if a.dtype == bool else lax.add(*_of_one_rank(a, b)))


def _subtract(a: Array, b: Array) -> Array:
    """Many operators end in a product, as dequantising does, and `x - min(x)` must be zero after those too."""
    return _rounded_if_mergeable(lax.sub(*_of_one_rank(rounded(a), rounded(b))))


def _multiply(a: Array, b: Array) -> Array:
    return a & b if a.dtype == bool else rounded(lax.mul(*_of_one_rank(a, b)))


def _divide(a: Array, b: Array) -> Array:
    """`a / b`, correctly rounded. Integers round towards zero."""
    if is_float(a.dtype):
        return rounded(exact_divide(widened(a), widened(b))).astype(a.dtype)
    return lax.div(*jnp.broadcast_arrays(a, b))


def _remainder(a: Array, b: Array, *, truncated: bool) -> Array:
    """The remainder with the sign of `b`, as Python's is, or if `truncated` with the sign of `a`, as C's is."""
    dtype, (a, b) = a.dtype, jnp.broadcast_arrays(widened(a), widened(b))
    rest = lax.rem(a, b)
    if not truncated:
        zero = jnp.copysign(0.0, lax.stop_gradient(b)) if is_float(dtype) else rest
        rest = jnp.where(rest == 0, zero, jnp.where((rest < 0) == (b < 0), rest, rest + b))
    return rest.astype(dtype)


def _declare_binary(kind: str, function: Callable[[Array, Array], Array]) -> None:
    @op(kind, since=7, **ELEMENTWISE)
    def adapter(a: Array, b: Array) -> Array:
        same_type(a, b)
        return function(a, b)


_declare_binary("Add", _add)
_declare_binary("Sub", _subtract)
_declare_binary("Mul", _multiply)
_declare_binary("Div", _divide)


def _declare_variadic(kind: str, function: Callable[[list[Array]], Array]) -> None:
    @op(kind, **ELEMENTWISE)
    def adapter(*inputs: Array) -> Array:
        same_type(*inputs)
        return function([widened(x) for x in inputs]).astype(inputs[0].dtype)


_declare_variadic("Max", functools.partial(functools.reduce, jnp.maximum))
_declare_variadic("Min", functools.partial(functools.reduce, jnp.minimum))
_declare_variadic("Sum", functools.partial(functools.reduce, _add))
_declare_variadic("Mean", lambda xs: _divide(functools.reduce(_add, xs), jnp.asarray(len(xs), xs[0].dtype)))


@op("Mod", since=10, **ELEMENTWISE)
def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    same_type(a, b)
    if fmod not in (0, 1):
        raise ValueError(f"fmod must be 0 or 1, got {fmod}")
    return _remainder(a, b, truncated=bool(fmod))


@op("Pow", since=7, **ELEMENTWISE)
def raise_to(base: Array, exponent: Frozen[PlainWeight]) -> Array:
    return power(base, exponent)
