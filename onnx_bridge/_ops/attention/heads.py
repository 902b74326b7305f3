"""What the attention adapters share: the layouts of heads and of caches, on arrays that may be padded."""

from jax.typing import DTypeLike

import jaxops
from jaxops.extend import Dim, NeedsExact, Size, Tensor, is_padded, match, padded, raw, require_static, with_unit_axes
from onnx_bridge._tracing import trace


def require_rank(x: Tensor, name: str, *ranks: int) -> None:
    if x.ndim not in ranks:
        raise ValueError(f"{name} must have {' or '.join(map(str, ranks))} dimensions, got the shape {x.shape}")


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    return x.astype(dtype)


def permuted(x: Tensor, *order: int) -> Tensor:
    return jaxops.transpose(x, order)


def with_rank(x: Tensor, rank: int) -> Tensor:
    return with_unit_axes(x, *range(rank - x.ndim))


def unpack(x: Tensor, heads: int) -> Tensor:
    """[..., heads * size] as [..., heads, size]."""
    require_static(x, [-1])
    if heads < 1 or x.shape[-1] % heads:
        raise ValueError(f"the number of heads must divide the hidden size {x.shape[-1]}, got {heads}")
    split = (heads, x.shape[-1] // heads)
    return padded(raw(x).reshape(*raw(x).shape[:-1], *split), (*x.shape[:-1], *split))


def pack(x: Tensor) -> Tensor:
    """[..., heads, size] as [..., heads * size]."""
    require_static(x, [-2, -1])
    hidden = x.shape[-2] * x.shape[-1]
    return padded(raw(x).reshape(*raw(x).shape[:-2], hidden), (*x.shape[:-2], hidden))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    require_rank(x, "an input with packed heads", 3)
    return permuted(unpack(x, heads), 0, 2, 1, 3)


def merge_heads(x: Tensor) -> Tensor:
    return pack(permuted(x, 0, 2, 1, 3))


def with_past(
    key: Tensor, value: Tensor, past_key: Tensor | None, past_value: Tensor | None
) -> tuple[Tensor, Tensor, Dim]:
    """The keys and values after those of the cache, and the cache's length."""
    if (past_key is None) != (past_value is None):
        raise ValueError("past_key and past_value must be given together")
    if past_key is None or past_value is None:
        return key, value, 0
    keys, values = match((past_key, 2), (past_value, 2))
    return jaxops.concatenate([keys, key], 2), jaxops.concatenate([values, value], 2), keys.shape[2]


def stays_in_place(tokens: Dim, *positions: int) -> bool:
    """Whether the node may overwrite these inputs, which are buffers for its caches.

    If so, no donated input may be padded, as that would copy it. And a stage for many `tokens` must not serve a
    single one, of which there will be thousands.
    """
    state = trace.current()
    if not all(state.node.inputs[at] in state.donated for at in positions):
        return False
    if sizes := [size for x in state.donated.values() if is_padded(x) for size in x.shape if isinstance(size, Size)]:
        raise NeedsExact(*sizes)
    bool(tokens > 1)  # it leaves a guard
    return True
