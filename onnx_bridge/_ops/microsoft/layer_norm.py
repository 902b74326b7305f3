"""Layer normalisation fused with the additions and look-ups that come before it."""

import functools

import jax.numpy as jnp
import numpy as np
from onnx import TensorProto

import jaxops
from jaxops.extend import elementwise, widened
from onnx_bridge._graph.inputs import Tensor
from onnx_bridge._graph.nodes import Builder
from onnx_bridge._graph.registry import op, require_inputs, rewrite
from onnx_bridge._ops.attention.heads import require_rank
from onnx_bridge._ops.attention.rotary import counting_from, look_up


def _sum(*terms: Tensor | None) -> Tensor:
    """The broadcast sum of the terms that are present, in float32 at least."""
    present = (each for each in terms if each is not None)
    wide = functools.partial(widened, floats_only=True)
    return elementwise(lambda *given: functools.reduce(jnp.add, map(wide, given)), *present)


def _skip(b: Builder, kind: str, terms: list[str], weights: list[str], epsilon: float) -> tuple[str, list[str], str]:
    """The normalised sum, its statistics and the sum. As separate nodes, the sum can join the product before it."""
    wide = [b.add("Cast", each, to=TensorProto.FLOAT) for each in terms if each]
    total = functools.reduce(functools.partial(b.add, "Add"), wide)
    inputs = [total, *(b.add("Cast", each, to=TensorProto.FLOAT) for each in weights if each)]
    _, *statistics = b.add_many(kind, inputs, 3 if kind == "LayerNormalization" else 2, epsilon=epsilon)
    y, total = (b.add("CastLike", each, weights[0]) for each in (b.add(kind, *inputs, epsilon=epsilon), total))
    return y, statistics, total


@rewrite("com.microsoft::SkipLayerNormalization")
def skip_layer_normalization(
    b: Builder, x: str, skip: str, gamma: str, beta: str = "", bias: str = "", *, epsilon: float = 1e-12
) -> tuple[str, ...]:
    y, statistics, total = _skip(b, "LayerNormalization", [x, skip, bias], [gamma, beta], epsilon)
    return y, *statistics, total


@rewrite("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    b: Builder, x: str, skip: str, gamma: str, bias: str = "", *, epsilon: float = 1e-12
) -> tuple[str, ...]:
    y, [inverse_rms], total = _skip(b, "RMSNormalization", [x, skip, bias], [gamma], epsilon)
    mean = b.add("Expand", b.constant(np.float32(0)), b.add("Shape", inverse_rms))  # nothing is subtracted
    return y, mean, inverse_rms, total


@op("com.microsoft::EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None = None,
    word_embedding: Tensor | None = None,
    position_embedding: Tensor | None = None,
    segment_embedding: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    require_inputs(word_embedding=word_embedding, position_embedding=position_embedding, gamma=gamma, beta=beta)
    assert word_embedding is not None and position_embedding is not None and gamma is not None
    require_rank(input_ids, "input_ids", 2)
    if (segment_ids is None) != (segment_embedding is None):
        raise ValueError("segment_ids and segment_embedding must be given together")
    position_ids = counting_from(0, input_ids, 1) if position_ids is None else position_ids
    total = _sum(
        look_up(word_embedding, input_ids, "word_embedding"),
        look_up(position_embedding, position_ids, "position_embedding"),
        None
        if segment_ids is None or segment_embedding is None
        else look_up(segment_embedding, segment_ids, "segment_embedding"),
    )
    y = jaxops.layer_norm(total, gamma, beta, epsilon=epsilon)
    counts = 0 * jaxops.arange_like(input_ids) if mask is None else jaxops.reduce_sum(mask == 1, 1, dtype=np.int32)
    return y.astype(word_embedding.dtype), counts, total.astype(word_embedding.dtype)
