"""Tests on each element, and the choice between two arrays that they feed."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.jit import operator
from jaxops._core.rules import elementwise


def _comparable(x: ArrayLike) -> Array:
    """`x` in a type that has infinities. Several one-byte floats turn the constant `inf` into NaN or a number."""
    x = jnp.asarray(x)
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 1 else x


@operator(padding=elementwise)
def isfinite(x: ArrayLike) -> Array:
    """True where `x` is neither infinite nor NaN. Integers and booleans are finite.

    >>> jaxops.isfinite(jnp.array([1.0, jnp.inf, jnp.nan]))
    Array([ True, False, False], dtype=bool)
    """
    return jnp.isfinite(_comparable(x))


@operator(padding=elementwise)
def isnan(x: ArrayLike) -> Array:
    """True where `x` is NaN.

    >>> jaxops.isnan(jnp.array([1.0, jnp.inf, jnp.nan]))
    Array([False, False,  True], dtype=bool)
    """
    return jnp.isnan(_comparable(x))


@operator("detect_negative", "detect_positive", padding=elementwise)
def isinf(x: ArrayLike, *, detect_negative: bool = True, detect_positive: bool = True) -> Array:
    """True where `x` is an infinity of a sign that is asked for.

    >>> jaxops.isinf(jnp.array([-jnp.inf, jnp.nan, jnp.inf]), detect_negative=False)
    Array([False, False,  True], dtype=bool)
    """
    x = _comparable(x)
    if detect_negative and detect_positive:
        return jnp.isinf(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise ValueError(f"only real infinities have a sign, got {x.dtype}")
    if not (detect_negative or detect_positive) or not jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.zeros_like(x, bool)
    return x == (jnp.inf if detect_positive else -jnp.inf)


@operator(padding=elementwise)
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> Array:
    """`x` where `condition` holds and `y` elsewhere. All three broadcast together.

    An element that is not chosen reaches neither the result nor its gradient, even if it is NaN.

    >>> jaxops.where(jnp.array([[True], [False], [True]]), jnp.array([1, 2]), jnp.array([-1, -2]))
    Array([[ 1,  2],
           [-1, -2],
           [ 1,  2]], dtype=int32)
    """
    shapes = [jnp.shape(each) for each in (condition, x, y)]
    try:
        jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"condition, x and y must broadcast together, got shapes {shapes}") from None
    return jnp.where(condition, x, y)
