"""ONNX Runtime's rotary embedding, which predates the standard one, and its form for images and text together."""

import jax.numpy as jnp
import numpy as np

from jaxops.extend import padded, raw, require_static, static_size
from onnx_bridge._graph.inputs import Frozen, Tensor
from onnx_bridge._ops.attention import rotary
from onnx_bridge._ops.attention.heads import require_rank
from onnx_bridge._ops.microsoft.limited import limited_op


@limited_op("RotaryEmbedding", only={"scale": 1.0, "is_packed_batching": 0})
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    require_rank(x, "input", 3, 4)
    require_rank(cos_cache, "cos_cache", 2)
    hidden, pairs = static_size(x, -1), static_size(cos_cache, 1)
    if position_ids.ndim < 2:  # the position of the first token
        require_static(position_ids)
        position_ids = rotary.counting_from(raw(position_ids).reshape(()), x, -2)
    if not rotary_embedding_dim:
        num_heads = hidden // max(2 * pairs, 1)
    options = {"interleaved": interleaved, "num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary.rotary_embedding(x, cos_cache, sin_cache, position_ids, **options)


@limited_op("MRotaryEmbedding", only={"is_packed_batching": 0})
def multimodal_rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Frozen[Tensor],
    sin_cache: Frozen[Tensor],
    *,
    mrope_section: tuple[int, ...],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """Each angle is taken at one of three positions: the token's time, height or width."""
    require_rank(position_ids, "position_ids", 3)
    require_static(position_ids, [0])
    cos, sin = rotary.angles_at(position_ids, cos_cache, sin_cache)
    pairs = np.arange(static_size(cos, -1))
    if (
        position_ids.shape[0] != 3
        or len(mrope_section) != 3
        or min(mrope_section) < 0
        or sum(mrope_section) != len(pairs)
    ):
        raise ValueError(
            f"it takes three positions for each token, and three sections that add up to {len(pairs)}, "
            f"got the shape {position_ids.shape} and {list(mrope_section)}"
        )
    in_turn = np.where(pairs < 3 * np.take(mrope_section, pairs % 3), pairs % 3, 0)
    sources = in_turn if mrope_layout else np.repeat(range(3), mrope_section)
    cos, sin = (
        padded(jnp.select([sources == at for at in range(3)], list(raw(each))) * scale, each.shape[1:])
        for each in (cos, sin)
    )
    heads = num_heads if rotary_embedding_dim else static_size(x, -1) // max(2 * len(pairs), 1)
    options = {"interleaved": interleaved, "num_heads": heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary.rotary_embedding(x, cos, sin, None, **options)
