"""The steps that the kernels of attention share."""

import functools
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.operation import is_static
from jaxops._core.settings import current_platform
from jaxops._primitives.precision import accumulator, contraction_operands

Reach: TypeAlias = tuple[int | None, int | None]  # how far a query sees to the left and to the right
_FEW_HEADS = 8  # for each key, which each of them reads again


def same_rank(*arrays: Array) -> list[Array]:
    return [lax.broadcast_to_rank(each, max(other.ndim for other in arrays)) for each in arrays]


def grouped_product(a: Array, b: Array) -> Array:
    """[..., heads, rows, n] times [..., groups, n, columns], in float32 at least. A group's heads share one product."""
    (heads, rows, inner), groups = a.shape[-3:], b.shape[-3]
    dtype = jnp.promote_types(jnp.promote_types(a.dtype, b.dtype), jnp.float32)
    stacked = a.reshape(*a.shape[:-3], groups, heads // max(groups, 1) * rows, inner)
    operands, precision = contraction_operands(*same_rank(stacked, b))
    product = jnp.matmul(*operands, precision=precision, preferred_element_type=dtype)
    return product.reshape(*product.shape[:-3], heads, rows, b.shape[-1])


def _summed_scores(query: Array, key: Array) -> Array:
    """The scores of one query for each head. For a matrix product, a GPU would first copy all the keys, transposed."""
    dtype = accumulator(jnp.promote_types(query.dtype, key.dtype))
    rows = query.reshape(*query.shape[:-3], key.shape[-3], -1, 1, query.shape[-1])
    sums = jnp.multiply(*same_rank(rows.astype(dtype), key[..., None, :, :].astype(dtype))).sum(-1)
    return sums.reshape(*sums.shape[:-3], query.shape[-3], 1, key.shape[-2])


def scaled_scores(query: Array, key: Array, scale: float) -> Array:
    (heads, queries), groups = query.shape[-3:-1], key.shape[-3]
    if current_platform() == "gpu" and queries == 1 and is_static(*query.shape) and heads <= _FEW_HEADS * groups:
        return _summed_scores(query, key) * scale
    if query.dtype.itemsize < 4:  # scaling the query would round it
        return grouped_product(query, key.mT) * scale
    return grouped_product(query * scale, key.mT)


def within(window: Reach, offset: Array, queries: int, keys: int, mask: Array | None) -> Array | None:
    """`mask`, less the keys outside each query's window."""
    left, right = window
    if left is None and right is None:
        return mask
    row, column = (lax.broadcasted_iota(jnp.int32, (1, queries, keys), axis) for axis in (1, 2))
    behind = jnp.add(*same_rank(row - column, jnp.asarray(offset).astype(jnp.int32)[..., None, None, None]))
    most = jnp.iinfo(jnp.int32).max
    parts = [] if mask is None else [jnp.asarray(mask)]
    parts += [] if left is None else [behind <= min(left, most)]
    parts += [] if right is None else [behind >= -min(right, most)]
    return functools.reduce(jnp.logical_and, same_rank(*parts))


def masked(scores: Array, mask: Array | None, bias: Array | None) -> Array:
    if bias is not None:
        scores = jnp.add(*same_rank(scores, jnp.asarray(bias).astype(scores.dtype)))
    if mask is None:
        return scores
    mask, scores = same_rank(jnp.asarray(mask), scores)
    return jnp.where(mask, scores, -jnp.inf)
