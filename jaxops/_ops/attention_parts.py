"""The two products of attention on their own, for variants that change the scores or the weights in between."""

import math

from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, fill, match, padded, raw, require_static, static_size
from jaxops._core.rules import aware
from jaxops._primitives.scores import grouped_product, scaled_scores


@operator("scale", padding=aware)
def attention_scores(query: TensorLike, key: TensorLike, *, scale: float | None = None) -> Tensor:
    """`query @ key.mT * scale`, as [batch, heads, queries, keys] in float32 at least.

    `query` is [batch, heads, queries, size] and `key` [batch, groups, keys, size], as in `attention`.

    >>> jaxops.attention_scores(jnp.ones((1, 2, 1, 4)), jnp.ones((1, 1, 3, 4))).ravel()
    Array([2., 2., 2., 2., 2., 2.], dtype=float32)
    """
    query, key = _grouped(as_tensor(query), as_tensor(key))
    if (size := static_size(query, 3)) != key.shape[3]:
        raise ValueError(f"query and key must have one size on their last axis, got {query.shape} and {key.shape}")
    scale = 1 / math.sqrt(max(size, 1)) if scale is None else scale
    return padded(scaled_scores(raw(query), raw(key), scale), (*query.shape[:3], key.shape[2]))


@operator(padding=aware)
def attention_average(weights: TensorLike, value: TensorLike) -> Tensor:
    """`weights @ value`, for weights in the shape of `attention_scores`, and values [batch, groups, keys, size].

    >>> jaxops.attention_average(jnp.full((1, 1, 1, 2), 0.5), jnp.array([[[[2.0], [4.0]]]]))
    Array([[[[3.]]]], dtype=float32)
    """
    weights, value = _grouped(as_tensor(weights), as_tensor(value))
    weights, value = match((weights, 3), (value, 2))
    result = grouped_product(fill(weights, 0, [3]), fill(value, 0, [2]))
    return padded(result.astype(value.dtype), (*weights.shape[:3], value.shape[3]))


def _grouped(many: Tensor, few: Tensor) -> list[Tensor]:
    """The arrays with one batch, once the heads of `many` are known to share those of `few`."""
    if (many.ndim, few.ndim) != (4, 4):
        raise ValueError(f"both arrays must have 4 dimensions, got the shapes {many.shape} and {few.shape}")
    heads, groups = static_size(many, 1), static_size(few, 1)
    if groups == 0 or heads % groups:
        raise ValueError(f"the query's {heads} heads must be a multiple of the key's {groups}")
    require_static(few, [3])
    return match((many, 0), (few, 0))
