"""Caches that are buffers: the model says how many of their rows hold tokens, so an input decides their size."""

import jax.numpy as jnp
import numpy as np

from jaxops.extend import Dim, NeedsExact, Size, fill, on_device, padded, raw, reserve, with_axis
from onnx_bridge._graph.inputs import Tensor
from onnx_bridge._graph.types import is_padded
from onnx_bridge._tracing import trace
from onnx_bridge._tracing.resolve import exactly


def first_rows(x: Tensor, axis: int, count: Dim) -> Tensor:
    """`x`, of which only the first `count` elements along `axis` are real. Unlike a slice, it moves nothing."""
    return with_axis(x, axis, count, raw(x).shape[axis])


def grown(cache: Tensor, rows: Dim) -> Tensor:
    """`cache` with room for `rows` tokens."""
    return with_axis(cache, 2, *reserve(rows))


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


def gather_beams(cache: Tensor, origins: Tensor, cached: Dim) -> Tensor:
    """A beam search's cache, [batch * beams, heads, tokens, size], as each beam sees it.

    Each of the first `cached` tokens is read from the beam that `origins`, [batch, beams, tokens], says it came from.
    """
    beams, (samples, _, capacity, _) = exactly(origins.shape[1]), raw(cache).shape
    given = raw(padded(fill(origins, 0).reshape(-1, raw(origins).shape[2]), (samples, capacity)))
    own = jnp.arange(samples, dtype=np.int32)[:, None]
    is_past = jnp.arange(capacity, dtype=np.int32)[None] < on_device(cached)
    rows = jnp.where(is_past, own // beams * beams + given, own)[:, None, :, None]
    return padded(jnp.take_along_axis(raw(cache), rows, 0, mode="clip"), cache.shape)
