"""The softmax that the bridge and the other operators share."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._casting import widened
from jaxops._jit import operator


@operator("axes", "log")
def softmax(x: ArrayLike, *, axes: tuple[int, ...] = (-1,), log: bool = False) -> Array:
    """The softmax over `axes` together, or its logarithm. A row with NaN, +inf or only -inf gives NaN."""
    wide = widened(x)
    # A maximum that loses a NaN does no harm: the sum finds it again.
    shifted = wide - jnp.max(lax.stop_gradient(wide), axes, keepdims=True, initial=-jnp.inf)
    weights = jnp.exp(shifted)
    total = jnp.sum(weights, axes, keepdims=True)
    return (shifted - jnp.log(total) if log else weights * (1 / total)).astype(jnp.result_type(x))
