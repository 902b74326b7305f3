"""What the attention adapters share: the layouts of heads and of caches."""

import jaxops
from jaxops.extend import Dim, equal, resolved
from onnx_bridge._graph.inputs import Tensor
from onnx_bridge._tracing.resolve import exactly


def require_rank(x: Tensor, name: str, *ranks: int) -> None:
    if x.ndim not in ranks:
        raise ValueError(f"{name} must have {' or '.join(map(str, ranks))} dimensions, got the shape {x.shape}")


def permuted(x: Tensor, *order: int) -> Tensor:
    return jaxops.transpose(x, order)


def with_rank(x: Tensor, rank: int) -> Tensor:
    return jaxops.expand_dims(x, range(rank - x.ndim)) if x.ndim < rank else x


def unpack(x: Tensor, heads: int) -> Tensor:
    """[..., heads * size] as [..., heads, size]."""
    if heads < 1 or (hidden := exactly(x.shape[-1])) % heads:
        raise ValueError(f"the number of heads must divide the hidden size {x.shape[-1]}, got {heads}")
    return jaxops.reshape(x, (*x.shape[:-1], heads, hidden // heads))


def pack(x: Tensor) -> Tensor:
    """[..., heads, size] as [..., heads * size]."""
    return jaxops.reshape(x, (*x.shape[:-2], exactly(x.shape[-2]) * exactly(x.shape[-1])))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    require_rank(x, "an input with packed heads", 3)
    return permuted(unpack(x, heads), 0, 2, 1, 3)


def merge_heads(x: Tensor) -> Tensor:
    return pack(permuted(x, 0, 2, 1, 3))


def cache_length(keys: Tensor, values: Tensor) -> Dim:
    if not equal(keys.shape[2], values.shape[2]):
        raise ValueError(f"the cache has {keys.shape[2]} keys, but {values.shape[2]} values")
    return resolved(keys.shape[2])


def with_past(
    key: Tensor, value: Tensor, past_key: Tensor | None, past_value: Tensor | None
) -> tuple[Tensor, Tensor, Dim]:
    """The keys and values after those of the cache, and the cache's length."""
    if (past_key is None) != (past_value is None):
        raise ValueError("past_key and past_value must be given together")
    if past_key is None or past_value is None:
        return key, value, 0
    cached = cache_length(past_key, past_value)
    return jaxops.concatenate([past_key, key], 2), jaxops.concatenate([past_value, value], 2), cached
