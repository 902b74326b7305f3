"""Arithmetic between tensors that broadcast together."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.extend import constant_power, divide, power, remainder, rounded, widened
from onnx_bridge._graph.inputs import Frozen, PlainWeight
from onnx_bridge._graph.registry import op
from onnx_bridge._ops import _steps
from onnx_bridge._ops._elementwise import ELEMENTWISE, same_type
from onnx_bridge._tracing import trace
from onnx_bridge._tracing.weights import EMBEDDED_ELEMENTS


def _rounded_if_mergeable(total: Array) -> Array:
    """XLA reorders a sum only to join its constants. A session's weights are arguments, so a bias needs no guard."""
    state = trace.current()
    constants = [x for x in state.inputs if isinstance(x, np.ndarray)]
    return rounded(total) if any(x.size <= EMBEDDED_ELEMENTS or not state.can_cut for x in constants) else total


def _add(a: Array, b: Array) -> Array:
    return _rounded_if_mergeable(jnp.add(a, b))


def _subtract(a: Array, b: Array) -> Array:
    """Many operators end in a product, as dequantising does, and `x - min(x)` must be zero after those too."""
    return _rounded_if_mergeable(jnp.subtract(rounded(a), rounded(b)))


def _declare_binary(kind: str, function: Callable[[Array, Array], Array], step: str) -> None:
    @op(kind, since=7, step=_steps.binary(step), **ELEMENTWISE)
    def adapter(a: Array, b: Array) -> Array:
        same_type(a, b)
        return function(a, b)


_declare_binary("Add", _add, "add")
_declare_binary("Sub", _subtract, "subtract")
_declare_binary("Mul", lambda a, b: rounded(jnp.multiply(a, b)), "multiply")
_declare_binary("Div", divide, "divide")


def _declare_variadic(kind: str, function: Callable[[list[Array]], Array]) -> None:
    @op(kind, **ELEMENTWISE)
    def adapter(*inputs: Array) -> Array:
        same_type(*inputs)
        return function([widened(x) for x in inputs]).astype(inputs[0].dtype)


_declare_variadic("Max", functools.partial(functools.reduce, jnp.maximum))
_declare_variadic("Min", functools.partial(functools.reduce, jnp.minimum))
_declare_variadic("Sum", functools.partial(functools.reduce, _add))
_declare_variadic("Mean", lambda xs: divide(functools.reduce(_add, xs), jnp.asarray(len(xs), xs[0].dtype)))


@op("Mod", since=10, **ELEMENTWISE)
def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    same_type(a, b)
    if fmod not in (0, 1):
        raise ValueError(f"fmod must be 0 or 1, got {fmod}")
    return remainder(a, b, truncated=bool(fmod))


@op("Pow", since=7, **ELEMENTWISE)
def raise_to(base: Array, exponent: Frozen[PlainWeight]) -> Array:
    if isinstance(exponent, np.ndarray) and exponent.size == 1:
        result = constant_power(widened(base), float(exponent.item()))
        if result is not None:
            return rounded(result).astype(base.dtype).reshape(jnp.broadcast_shapes(base.shape, exponent.shape))
    return power(base, trace.to_device(exponent))
