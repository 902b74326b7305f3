"""Arithmetic that XLA would otherwise simplify into a slightly different answer."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def exact_divide(a: ArrayLike, b: ArrayLike) -> Array:
    """`a / b`, correctly rounded, for results that are floored, rounded or compared.

    XLA turns division by a constant or a broadcast value into multiplication by its reciprocal, after
    which `floor(41 / 41)` can be 0. Making the divisor depend on both stops that and still fuses.
    """
    a, b = jnp.broadcast_arrays(*(jnp.asarray(each, jnp.result_type(a, b)) for each in (a, b)))
    return a / lax.select(jnp.isnan(jnp.minimum(a, b)), jnp.full_like(b, jnp.nan), b)
