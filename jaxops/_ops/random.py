"""Drawing random numbers, so that each depends on its true position and not on the padding."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, fill, holds, on_device, padded, positions, raw, require_static
from jaxops._core.rules import aware
from jaxops._ops.casting import widened
from jaxops._ops.softmax import softmax

Sampler = Callable[..., Array]  # such as `jax.random.normal`


@operator("sampler", "dtype", "stable", padding=aware)
def random_like(
    key: Array,
    like: TensorLike,
    sampler: Sampler = jax.random.uniform,
    *,
    dtype: DTypeLike = np.float32,
    stable: bool = True,
) -> Tensor:
    """Samples in the shape of `like`, from `sampler(key, shape=, dtype=)`.

    If `stable`, a key gives the same samples however `like` is padded, since each comes from its own position.
    Otherwise it is faster, and for a plain array gives what the sampler itself does.

    >>> kept = jaxops.Padded(jnp.zeros(4), (jnp.array(2),))
    >>> padded, exact = (jaxops.random_like(jax.random.key(0), x, jax.random.normal) for x in (kept, jnp.zeros(2)))
    >>> bool((padded.trim() == exact).all())
    True
    """
    like = as_tensor(like)
    capacities = raw(like).shape
    if not stable:
        return padded(sampler(key, shape=capacities, dtype=dtype), like.shape)
    position = jnp.zeros(capacities, np.uint32)
    for axis, (size, capacity) in enumerate(zip(like.shape, capacities, strict=True)):
        position = position * on_device(size, np.uint32) + positions(capacity, axis, len(capacities)).astype(np.uint32)
    samples = jax.vmap(lambda at: sampler(jax.random.fold_in(key, at), shape=(), dtype=dtype))(position.ravel())
    return padded(samples.reshape(capacities), like.shape)


@operator("count", "stable", padding=aware)
def categorical(key: Array, logits: TensorLike, count: int = 1, *, stable: bool = True) -> Tensor:
    """Draw `count` classes, with replacement, for each row of `logits`, [batch, classes]. The result is [batch, count].

    `stable` is as in `random_like`, and needs a static number of classes.

    >>> jaxops.categorical(jax.random.key(0), jnp.array([[-jnp.inf, 0.0]]), 3)
    Array([[1, 1, 1]], dtype=int32)
    """
    logits = as_tensor(logits)
    if logits.ndim != 2 or not holds(logits.shape[1] != 0):
        raise ValueError(f"it takes log-probabilities of shape [batch, classes], got {list(logits.shape)}")
    if count < 0:
        raise ValueError(f"the number of samples cannot be negative, got {count}")
    if stable:  # the running sum rounds differently at another length
        require_static(logits, [1])
    chances = softmax(widened(fill(logits, -math.inf, [1])))
    # A parallel running sum can creep up at a class that has no chance, which would then be drawn.
    bounds = lax.cummax(jnp.where(chances > 0, jnp.cumsum(chances, 1), 0), 1)
    like = padded(jnp.zeros((bounds.shape[0], count)), (logits.shape[0], count))
    points = raw(random_like(key, like, dtype=bounds.dtype, stable=stable)) * bounds[:, -1:]
    classes = jax.vmap(functools.partial(jnp.searchsorted, side="right"))(bounds, points)
    return padded(jnp.where(bounds[:, -1:] > 0, classes, 0), like.shape)
