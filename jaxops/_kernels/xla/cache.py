"""Writing new rows into a cache. XLA does so in place where the cache's memory is donated, or is a loop's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Rows(NamedTuple):
    """Where each sample's new rows go. Every field is an int32 vector over the batch."""

    starts: Array  # the first new row's place, after any eviction
    counts: Array
    evicted: Array | None = None  # how many of the oldest rows first leave, so that the others move down


def append(cache: Array, new: Array, rows: Rows, *, clears: bool = False) -> Array:
    """`cache` is [batch, heads, capacity, size], and `new` [batch, heads, tokens, size].

    With `clears`, zeros follow the new rows. Rows that would lie outside the cache are dropped.
    """
    capacity = cache.shape[2]
    places, kept = lax.broadcasted_iota(jnp.int32, (1, 1, capacity, 1), 2), rows.starts[:, None, None, None]
    if rows.evicted is not None:
        moved = jax.vmap(lambda own, count: jnp.roll(own, -count, 1))(cache, rows.evicted)
        kept = jnp.minimum(kept, capacity - rows.evicted[:, None, None, None])
        cache = jnp.where(places < kept, moved, cache)
    if clears:
        cache = jnp.where(places < kept, cache, jnp.zeros((), cache.dtype))
    step = lax.broadcasted_iota(jnp.int32, (1, new.shape[2]), 1)
    targets = rows.starts[:, None] + step
    targets = jnp.where((step < rows.counts[:, None]) & (targets >= 0), targets, capacity)
    # Unless the indices cover the leading axes, XLA transposes the whole cache so that they do.
    samples, heads = (lax.broadcasted_iota(jnp.int32, new.shape[:3], axis) for axis in (0, 1))
    return cache.at[samples, heads, targets[:, None]].set(new, mode="drop")
