"""GroupQueryAttention: a decoder's attention, with its rotary embedding and the update of its cache."""

from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.extend import Decoding, apply, check_choice
from onnx_bridge._graph.inputs import Frozen, Sizes, Tensor
from onnx_bridge._graph.registry import op, require_inputs
from onnx_bridge._ops.attention.buffers import first_rows, grown, stays_in_place
from onnx_bridge._ops.attention.heads import cache_length, pack, permuted, require_rank, unpack
from onnx_bridge._ops.microsoft.spans import shared_span

_STAGES = (None, "masked", "weights")


@op("com.microsoft::GroupQueryAttention", heavy=True)
def group_query_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    total_sequence_length: Sizes | None = None,
    cos_cache: Frozen[Tensor | None] = None,
    sin_cache: Frozen[Tensor | None] = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Array | None = None,
    k_scale: Frozen[Array | None] = None,
    v_scale: Frozen[Array | None] = None,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Tensor, ...]:
    require_inputs(seqlens_k=seqlens_k, total_sequence_length=total_sequence_length)
    assert seqlens_k is not None and total_sequence_length is not None
    if qk_output not in range(len(_STAGES)):
        raise ValueError(f"qk_output must be 0, 1 or 2, got {qk_output}")
    if local_window_size != -1 and (local_window_size < 1 or not causal):
        raise ValueError(f"local_window_size must be -1, or positive with causal=1, got {local_window_size}")
    query, key, value = _heads(query, key, value, num_heads, kv_num_heads)
    if q_norm_weight is not None or k_norm_weight is not None:
        require_inputs(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
        if key is None:
            query, key, value = jaxops.split(query, [num_heads, kv_num_heads, kv_num_heads], 2)
        query = jaxops.rms_norm(query, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        key = jaxops.rms_norm(key, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)
    scales = _scales({"k": (k_quant_type, k_scale), "v": (v_quant_type, v_scale)}, kv_num_heads)
    caches = _caches(query, past_key, past_value, kv_num_heads, is_quantized=scales is not None)
    total, cached = total_sequence_length.item(), cache_length(*caches)
    is_buffer = bool(sliding_window_cache) or (not getattr(total, "traced", False) and bool(total <= cached))
    in_place = is_buffer and stays_in_place(query.shape[1], 3, 4)
    if not is_buffer:
        caches = [grown(each, apply("max", total, cached)) for each in caches]
    if attention_bias is not None:
        require_rank(attention_bias, "attention_bias", 4)
        if attention_bias.shape[3] < total:
            raise ValueError(f"attention_bias must cover {total} keys, got the shape {attention_bias.shape}")

    tables = (cos_cache, sin_cache) if do_rotary else None
    limits = None if sliding_window_cache else (cached, caches[0].shape[2])
    span = shared_span(query, seqlens_k, total, query_seqlens, position_ids, tables, limits)
    decoding = Decoding(
        interleaved=bool(rotary_interleaved),
        window=None if local_window_size == -1 else local_window_size,
        scale=scale or None,
        softcap=softcap,
        causal=bool(causal),
        evicts=bool(sliding_window_cache),
        # As in ONNX Runtime, a buffer that is updated in place keeps whatever follows its tokens.
        clears=not in_place,
        bits=None if scales is None else kv_cache_bit_width or 8,
        keep=_STAGES[qk_output],  # type: ignore[arg-type]
    )
    sink = jnp.zeros(1, query.dtype) if head_sink is None and smooth_softmax == 1 else head_sink
    extras = {"bias": attention_bias, "sink": sink, "scales": scales, **vars(span)}
    y, *presents, scores = decoding(query, key, value, *caches, **extras)
    if scores is None:
        return pack(y), *presents
    if sliding_window_cache:
        raise ValueError("qk_output cannot be combined with sliding_window_cache")
    return pack(y), *presents, first_rows(jaxops.where(scores == -np.inf, 0, scores), 3, total)


def _heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, groups: int
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Each as [batch, tokens, heads, size]. Without a key, the query has the heads of all three."""
    require_rank(query, "query", 3)
    if key is None:
        return unpack(query, heads + 2 * groups), None, value
    require_inputs(value=value)
    assert value is not None
    return unpack(query, heads), unpack(key, groups), unpack(value, groups)


def _caches(
    query: Tensor, keys: Tensor | None, values: Tensor | None, groups: int, *, is_quantized: bool
) -> list[Tensor]:
    """The past keys and values, which are empty if the node has none."""
    if keys is None and values is None and not is_quantized:
        return [permuted(query[:, :0, :groups], 0, 2, 1, 3)] * 2
    require_inputs(past_key=keys, past_value=values)
    assert keys is not None and values is not None
    for past in (keys, values):
        require_rank(past, "the cache", 4)
        if not is_quantized and past.dtype != query.dtype:
            raise ValueError(f"without scales, the cache must be {query.dtype}, got {past.dtype}")
    return [keys, values]


def _scales(given: dict[str, tuple[str, Array | None]], heads: int) -> tuple[Array, ...] | None:
    """The scales of a quantised cache, in shapes that broadcast against it."""
    if all(kind == "NONE" for kind, _ in given.values()):
        return None
    scales = []
    for name, (kind, scale) in given.items():
        check_choice(f"{name}_quant_type", kind, ("PER_TENSOR", "PER_CHANNEL"))
        require_inputs(**{f"{name}_scale": scale})
        scales.append(jnp.reshape(cast(Array, scale), (1, 1, 1, 1) if kind == "PER_TENSOR" else (1, heads, 1, -1)))
    return tuple(scales)
