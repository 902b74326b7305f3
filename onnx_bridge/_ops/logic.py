"""Comparisons, logic on booleans and on bits, and selection."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from jaxops.extend import elementwise
from onnx_bridge._graph.inputs import Value
from onnx_bridge._graph.registry import op
from onnx_bridge._graph.types import is_float
from onnx_bridge._ops._elementwise import ELEMENTWISE, require_bool, require_integer, same_type
from onnx_bridge._tracing.evaluator import device_value
from onnx_bridge._tracing.values import SizeArray


def _declare(
    kind: str, since: int, function: Callable[..., Array], check: Callable[[Array], None] | None = None
) -> None:
    @op(kind, since=since, numbers_from_text=True, differentiable=False, **ELEMENTWISE)
    def adapter(a: Array, b: Array) -> Array:
        same_type(a, b)
        if check is not None:
            check(a)
        return function(a, b)


_declare("Equal", 7, jnp.equal)
_declare("Less", 7, jnp.less)
_declare("Greater", 7, jnp.greater)
_declare("LessOrEqual", 12, jnp.less_equal)
_declare("GreaterOrEqual", 12, jnp.greater_equal)
_declare("And", 7, jnp.logical_and, require_bool)
_declare("Or", 7, jnp.logical_or, require_bool)
_declare("Xor", 7, jnp.logical_xor, require_bool)
_declare("BitwiseAnd", 18, jnp.bitwise_and, require_integer)
_declare("BitwiseOr", 18, jnp.bitwise_or, require_integer)
_declare("BitwiseXor", 18, jnp.bitwise_xor, require_integer)


@op("Not", differentiable=False, **ELEMENTWISE)
def logical_not(x: Array) -> Array:
    require_bool(x)
    return ~x


@op("BitwiseNot", since=18, differentiable=False, **ELEMENTWISE)
def bitwise_not(x: Array) -> Array:
    require_integer(x)
    return ~x


@op("BitShift", since=11, differentiable=False, **ELEMENTWISE)
def bit_shift(x: Array, amount: Array, *, direction: str) -> Array:
    same_type(x, amount)
    require_integer(x)
    if direction not in ("LEFT", "RIGHT"):
        raise ValueError(f"direction must be 'LEFT' or 'RIGHT', got {direction!r}")
    return x << amount if direction == "LEFT" else x >> amount


@op("IsNaN", since=9, differentiable=False, **ELEMENTWISE)
def is_nan(x: Array) -> Array:
    return jaxops.isnan(x)


@op("IsInf", since=10, differentiable=False, **ELEMENTWISE)
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return jaxops.isinf(x, detect_negative=bool(detect_negative), detect_positive=bool(detect_positive))


@op("Where", since=9, **ELEMENTWISE)
def where(condition: Array, x: Array, y: Array) -> Array:
    require_bool(condition)
    same_type(x, y)
    return jaxops.where(condition, x, y)


@op("jaxops::GradientWhere", container=True)
def gradient_where(condition: Value, x: Value, *, chosen: bool) -> Value:
    """`x`, with a gradient only where `condition` equals `chosen`. What has no gradient stays as it is."""
    if isinstance(x, (np.ndarray, SizeArray)) or not is_float(x.dtype):
        return x
    condition = device_value(condition)
    return elementwise(lambda c, x: jnp.where(c == chosen, x, lax.stop_gradient(x)), condition, x)
