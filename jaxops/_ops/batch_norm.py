"""Normalisation by statistics that are given."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, require_static
from jaxops._core.rules import same_shape


def _by_channel(normalize: Callable[..., Array], x: TensorLike, *given: TensorLike, **options: object) -> Tensor:
    x = as_tensor(x)
    require_static(x, [-1 if options["channels_last"] or x.ndim < 2 else 1])
    return same_shape(normalize, x, *given, **options)


@operator("channels_last", padding=_by_channel)
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    mean: ArrayLike,
    variance: ArrayLike,
    *,
    epsilon: float = 1e-5,
    channels_last: bool = False,
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, where those four hold one number for each channel.

    `x` is [batch, channels, ...], or [..., channels] with `channels_last`. To train, pass the batch's `moments`.

    >>> x = jnp.array([[1., 10.], [3., 30.]])
    >>> jaxops.batch_norm(x, jnp.ones(2), jnp.zeros(2), x.mean(0), x.var(0), epsilon=0).round(3)
    Array([[-1., -1.], [ 1.,  1.]], dtype=float32)
    """
    x = jnp.asarray(x)
    axis = x.ndim - 1 if channels_last else 1
    if not 0 <= axis < x.ndim:
        raise ValueError(f"x must have a channel axis, got the shape {x.shape}")
    given = {"scale": scale, "bias": bias, "mean": mean, "variance": variance}
    for name, value in given.items():
        if np.shape(value) != (x.shape[axis],):
            raise ValueError(f"{name} must have the shape ({x.shape[axis]},), got {np.shape(value)}")
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else np.dtype(np.float32)
    working = jnp.promote_types(dtype, np.float32)
    others = [at for at in range(x.ndim) if at != axis]
    scale, bias, mean, variance = (jnp.expand_dims(jnp.asarray(each, working), others) for each in given.values())
    factor = scale * lax.rsqrt(variance + jnp.asarray(epsilon, working))
    return ((x.astype(working) - mean) * factor + bias).astype(dtype)
