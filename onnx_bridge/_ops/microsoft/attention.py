"""Attention and MultiHeadAttention, as ONNX Runtime's transformer optimiser writes them."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.extend import Dim, attend, elementwise, equal
from onnx_bridge._graph.inputs import PlainWeight, Sizes, Tensor
from onnx_bridge._graph.registry import op, require_inputs
from onnx_bridge._ops._indices import check_range
from onnx_bridge._ops.attention.buffers import first_rows, gather_beams, stays_in_place
from onnx_bridge._ops.attention.heads import merge_heads, permuted, require_rank, split_heads, with_past
from onnx_bridge._ops.microsoft.limited import limited_op
from onnx_bridge._tracing.resolve import exactly


def _sum(x: Tensor, y: Tensor) -> Tensor:
    return elementwise(lambda a, b: jnp.add(*jnp.broadcast_arrays(a, b.astype(a.dtype))), x, y)


def _visible(mask: Tensor, key: Tensor) -> Tensor:
    """Any of the forms of a padding mask, as booleans of the shape [batch, 1, queries or 1, keys]."""
    require_rank(mask, "the mask", 1, 2, 3)
    if mask.ndim > 1:
        return jaxops.expand_dims(mask > 0, range(1, 5 - mask.ndim))
    batch, position = key.shape[0], jaxops.arange_like(key, 2)

    def column(first: Dim) -> Tensor:
        return jaxops.expand_dims(jaxops.crop(mask, [first], [batch]), 1)

    if equal(mask.shape[0], batch):
        seen = position < jaxops.expand_dims(mask, 1)
    elif equal(mask.shape[0], 3 * batch + 2):  # the lengths, then running totals that only a packed kernel needs
        seen = position < column(0)
    elif equal(mask.shape[0], 2 * batch):  # the ends, then the starts
        seen = (position < column(0)) & (position >= column(batch))
    else:
        raise ValueError(f"a mask of lengths must have 1, 2 or 3 for each of {batch} samples, got {mask.shape[0]}")
    return jaxops.expand_dims(seen, (1, 2))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Dim,
    mask: Tensor | None,
    bias: Tensor | None,
    filter_value: float,
    scale: float,
    causal: bool,
    *,
    keeps_scores: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """A hidden key is given a penalty, not removed, so a fully masked row is an average as in ONNX Runtime."""
    penalty: Tensor | None = None
    if mask is not None:
        penalty = jaxops.where(_visible(mask, key), 0, np.float32(filter_value))
    if causal:
        row, column = jaxops.expand_dims(jaxops.arange_like(query, 2), 1), jaxops.arange_like(key, 2)
        first, count = (jnp.asarray(size, np.int32) for size in (past, query.shape[2]))
        future = (column > row + first) & (row < count - 1)  # the last query sees all
        penalty = jaxops.where(future, np.finfo(np.float32).min, np.float32(0) if penalty is None else penalty)
    if penalty is not None:
        bias = penalty if bias is None else _sum(penalty, bias)
    y, scores = attend(query, key, value, bias=bias, scale=scale or None, keep="masked" if keeps_scores else None)
    return merge_heads(y), scores


def _with_cache(
    key: Tensor, value: Tensor, past_key: Tensor | None, past_value: Tensor | None, filled: Sizes | None
) -> tuple[Tensor, Tensor, Dim, list[Tensor]]:
    """As `with_past`, with the presents too. With `filled`, the past is a buffer that holds so many tokens."""
    if filled is None or past_key is None or past_value is None:
        key, value, cached = with_past(key, value, past_key, past_value)
        return key, value, cached, [key, value]
    cached, capacity = filled.item(), past_key.shape[2]
    if cached < 0 or (total := cached + key.shape[2]) > capacity:
        raise ValueError(f"a buffer of {capacity} tokens cannot take {key.shape[2]} more after {cached}")
    start = jnp.asarray(cached, np.int32)
    presents = [jaxops.cache_append(past, new, start) for past, new in ((past_key, key), (past_value, value))]
    key, value = (first_rows(each, 2, total) for each in presents)
    return key, value, cached, presents


def _of_their_beams(caches: list[Tensor], origins: Tensor, cached: Dim) -> list[Tensor]:
    """In a beam search, each of the `cached` tokens is read from the beam that `origins` says it came from."""
    require_rank(origins, "cache_indirection", 3)
    beams = exactly(origins.shape[1])
    if not equal(origins.shape[0] * beams, caches[0].shape[0]) or origins.shape[2] < cached:
        raise ValueError(f"cache_indirection must be [batch, beams, at least {cached} tokens], got {origins.shape}")
    is_past = jaxops.arange_like(origins, 2) < jnp.asarray(cached, np.int32)
    check_range(jaxops.where(is_past, origins, 0), beams, "cache_indirection holds {value}, of {limit} beams")
    return [gather_beams(each, origins, cached) for each in caches]


def _picked(x: Tensor, axis: int, at: int) -> Tensor:
    return x[(slice(None),) * axis + (at,)]


@limited_op("Attention", only={"do_rotary": 0}, idle=["rotary_embedding_dim"], heavy=True)
def attention(
    x: Tensor,
    weights: PlainWeight,
    bias: Array | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Sizes | None = None,
    *,
    past_present_share_buffer: int = 0,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    output_count: int,
) -> tuple[Tensor, ...]:
    require_rank(x, "input", 3)
    hidden = weights.shape[-1]
    sizes = list(qkv_hidden_sizes) or [hidden // 3] * 3
    if len(sizes) != 3 or sum(sizes) != hidden:
        raise ValueError(f"the {hidden} columns of the weights cannot be cut into Q, K and V of the sizes {sizes}")
    if weights.ndim != 2 or (bias is not None and bias.shape != (hidden,)):
        raise ValueError(f"it takes a matrix of weights, and a bias for each of its {hidden} columns")
    projected = jaxops.matmul(x, weights, bias=bias)
    query, key, value = (split_heads(each, num_heads) for each in jaxops.split(projected, sizes, 2))
    past_key, past_value = (None, None) if past is None else (_picked(past, 0, 0), _picked(past, 0, 1))
    if past_present_share_buffer:
        require_inputs(past=past, past_sequence_length=past_sequence_length)
    key, value, cached, presents = _with_cache(
        key, value, past_key, past_value, past_sequence_length if past_present_share_buffer else None
    )
    y, _ = _attend(
        query, key, value, cached, mask_index, attention_bias, mask_filter_value, scale, bool(unidirectional)
    )
    return (y,) if output_count == 1 else (y, jaxops.stack(presents))


def _separate(query: Tensor, key: Tensor | None, value: Tensor | None, bias: Array | None, heads: int) -> list[Tensor]:
    """Q, K and V with their heads on axis 1 and their biases added, from any of the forms that they come in."""
    projected = key is not None and key.ndim == 4  # a cross-attention cache, which has had its bias
    if query.ndim == 5:
        parts = [permuted(_picked(query, 3, at), 0, 2, 1, 3) for at in range(3)]
    elif key is not None and key.ndim == 5:
        parts = [split_heads(query, heads), *(permuted(_picked(key, 3, at), 0, 2, 1, 3) for at in range(2))]
    else:
        require_inputs(key=key, value=value)
        assert key is not None and value is not None
        parts = [split_heads(query, heads), *(each if projected else split_heads(each, heads) for each in (key, value))]
    if bias is None:
        return parts
    biases = jaxops.split(bias, [heads * exactly(each.shape[3]) for each in parts])
    return [
        part if projected and at else _sum(part, jaxops.reshape(each, (heads, 1, -1)))
        for at, (part, each) in enumerate(zip(parts, biases, strict=True))
    ]


@op("com.microsoft::MultiHeadAttention", heavy=True)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Array | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Sizes | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    output_count: int,
) -> tuple[Tensor | None, ...]:
    query, key, value = _separate(query, key, value, bias, num_heads)
    if past_sequence_length is not None:
        stays_in_place(query.shape[2], 6, 7)
    key, value, cached, presents = _with_cache(key, value, past_key, past_value, past_sequence_length)
    if cache_indirection is not None and past_key is not None:
        key, value = _of_their_beams([key, value], cache_indirection, cached)
    masks = (key_padding_mask, attention_bias, mask_filter_value)
    y, scores = _attend(query, key, value, cached, *masks, scale, bool(unidirectional), keeps_scores=output_count > 3)
    return y, *presents, scores
